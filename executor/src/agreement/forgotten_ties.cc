#include "executor/src/agreement/forgotten_ties.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/run/layout.h"
#include "executor/src/startup/all_gather.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// A weight is described by these fields, each of which ends in a NUL.
enum Field {
  kStage,
  kShape,
  kValues,
  kKind,
  kObject,
  kMayBeTied,
  kIsReused,
  kIsShared,
  kIsListed,
  kName,
  kNumFields
};
using Print = std::vector<std::string>;

// Fewer numbers than this are often set by hand.
constexpr int64_t kFewestShared = 4;

// Leaves out weights such as zeros, an identity or a ramp, which are equal by
// design, unless blocks are known to share them.
std::string Fingerprints(const Account& account, const Tensors& weights) {
  TensorSet tied;
  for (const TiedWeight& weight : account.listed().tied) {
    for (const at::Tensor& copy : weight.copies) tied.Add(copy);
  }
  std::string text;
  for (const at::Tensor& weight : weights) {
    const at::Tensor values = account.Values(weight);
    if (tied.Has(weight) || IsSubclass(values) || values.is_meta() ||
        !values.has_storage() || values.storage().nbytes() == 0 ||
        !values.is_floating_point()) {
      continue;
    }
    // In the order of memory, which a transposed view has too.
    const auto order = MemoryOrder(values);
    const at::Tensor stored = order.empty() ? values : values.permute(order);
    const at::Tensor sample = SampleOf(stored, 64).cpu();
    const double* numbers = sample.const_data_ptr<double>();
    const auto distinct = std::set(numbers, numbers + sample.numel()).size();
    const bool is_by_design =
        2 * distinct <= sample.numel() || distinct == 1 ||
        std::is_sorted(numbers, numbers + sample.numel()) ||
        std::is_sorted(numbers, numbers + sample.numel(), std::greater());
    const Leaf& leaf = account.LeafOf(weight);
    const std::string shared_as = is_by_design ? leaf.shared_as : "";
    if (is_by_design && shared_as.empty()) continue;
    const bool may_be_tied =
        (weight.numel() >= kFewestShared || is_by_design) &&
        weight.requires_grad() &&
        (account.WasReached(weight) || IsSubclass(weight));
    const std::string shape = absl::StrJoin(stored.sizes(), "x");
    const size_t hash = std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(numbers), sample.nbytes()});
    for (const std::string& field :
         {absl::StrCat(account.StageOf(weight)), shape,
          absl::StrCat(shape, "/", hash, shared_as), leaf.kind,
          absl::StrFormat("%d/%p", getpid(), weight.unsafeGetTensorImpl()),
          std::string(may_be_tied ? "yes" : ""),
          std::string(account.IsReused(weight) ? "yes" : ""),
          std::string(is_by_design ? "yes" : ""),
          std::string(account.IsListed(weight) ? "yes" : ""),
          account.NameOf(weight)}) {
      text.append(field).push_back('\0');
    }
  }
  return text;
}

std::vector<Print> ReadPrints(const std::string& text) {
  const std::vector<std::string> fields =
      absl::StrSplit(text, absl::ByChar('\0'));
  std::vector<Print> prints;
  for (auto next = fields.begin(); fields.end() - next >= kNumFields;
       next += kNumFields) {
    prints.emplace_back(next, next + kNumFields);
  }
  return prints;
}

struct Place {
  const Print& print() const { return (*stage)[index]; }
  // The weight `offset` further on, or null.
  const Print* Beside(int offset) const {
    const size_t other = index + offset;
    return other < stage->size() ? &(*stage)[other] : nullptr;
  }

  const std::vector<Print>* stage;
  int index;
};

// How the weights around two equal ones compare, place by place.
struct Surroundings {
  Surroundings(const Place& a, const Place& b) {
    for (int offset = -a.index; a.Beside(offset) != nullptr; ++offset) {
      const Print& mine = *a.Beside(offset);
      const Print* theirs = b.Beside(offset);
      if (offset == 0 || theirs == nullptr) continue;
      const bool is_equal = mine[kValues] == (*theirs)[kValues];
      has_equal_neighbour |= is_equal && std::abs(offset) == 1;
      differ |= !is_equal && mine[kShape] == (*theirs)[kShape] &&
                mine[kKind] == (*theirs)[kKind];
    }
  }

  bool has_equal_neighbour = false;
  // Some weights are alike in all but their values.
  bool differ = false;
};

// Whether all that `a`'s stage has in common with `b`'s is applied again and
// again, as the one layer of ALBERT is.
bool RepeatsAllInCommon(const Place& a, const Place& b) {
  return std::ranges::all_of(*a.stage, [&](const Print& mine) {
    return !mine[kIsReused].empty() ||
           std::ranges::none_of(*b.stage, [&](const Print& theirs) {
             return mine[kValues] == theirs[kValues];
           });
  });
}

// Layers that were copied, or drawn from one seed, are equal all along. So is a
// weight that every layer sets by one formula, which many `places` then have.
bool AreClones(const Place& a, const Place& b, size_t places) {
  if (!a.print()[kIsShared].empty() || a.print()[kKind] != b.print()[kKind] ||
      RepeatsAllInCommon(a, b) || RepeatsAllInCommon(b, a)) {
    return false;
  }
  const Surroundings around(a, b);
  if (around.has_equal_neighbour) return !around.differ;
  return places > 2 || (a.stage->size() == 1 && b.stage->size() == 1);
}

}  // namespace

absl::Status ForgottenTies::CheckLateLeaves(const Account& account) {
  const Tensors unlisted = account.Unlisted();
  if (unlisted.size() <= most_unlisted_) return absl::OkStatus();
  const size_t known = std::exchange(most_unlisted_, unlisted.size());
  const Tensors late(unlisted.begin() + static_cast<ptrdiff_t>(known),
                     unlisted.end());
  for (const Print& print : ReadPrints(Fingerprints(account, late))) {
    const auto found = names_.find(print[kValues]);
    if (found == names_.end() || print[kMayBeTied].empty()) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s holds what %s started from, so it is a copy that has not been "
        "trained; let that stage give a penalty on it to add_loss, list both "
        "in `tied`, or turn check_ties off",
        print[kName], found->second));
  }
  return absl::OkStatus();
}

absl::Status ForgottenTies::Check(const Account& account, Transport& pipeline,
                                  Streams& streams) {
  most_unlisted_ = account.Unlisted().size();
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> texts,
      AllGather(Fingerprints(account, account.AllWeights()), pipeline,
                streams));
  std::map<std::string, std::vector<Print>> stages;
  for (const std::string& text : texts) {
    for (const Print& print : ReadPrints(text)) {
      stages[print[kStage]].push_back(print);
      if (!print[kIsListed].empty() && !print[kMayBeTied].empty())
        names_.emplace(print[kValues], print[kName]);
    }
  }
  std::map<std::string, std::vector<Place>> equal;
  for (const auto& [stage, prints] : stages) {
    for (int index = 0; index < prints.size(); ++index) {
      if (!prints[index][kMayBeTied].empty())
        equal[prints[index][kValues]].push_back({&prints, index});
    }
  }
  for (const auto& [values, places] : equal) {
    const Place& a = places[0];
    // A weight that one stage has twice is a clone's.
    if (std::ranges::adjacent_find(places, {}, &Place::stage) != places.end())
      continue;
    for (const Place& b : places) {
      if (b.stage == a.stage || a.print()[kObject] == b.print()[kObject] ||
          AreClones(a, b, places.size())) {
        continue;
      }
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s and %s hold the same values, and would train apart; list both "
          "in `tied` if the model shares them, let each stage give a penalty "
          "on its weights to add_loss, or turn check_ties off",
          a.print()[kName], b.print()[kName]));
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
