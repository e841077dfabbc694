#include "executor/src/agreement/forgotten_ties.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <set>
#include <string>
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
enum Field { kStage, kValues, kKind, kObject, kMayBeTied, kName, kNumFields };
using Print = std::vector<std::string>;

// Leaves out weights such as zeros or an identity, which are equal by design.
std::string Fingerprints(const Account& account) {
  TensorSet tied;
  for (const TiedWeight& weight : account.listed().tied) {
    for (const at::Tensor& copy : weight.copies) tied.Add(copy);
  }
  std::string text;
  for (const at::Tensor& weight : account.AllWeights()) {
    const at::Tensor values = account.Values(weight);
    if (tied.Has(weight) || IsSubclass(values) || values.is_meta() ||
        !values.has_storage() || values.storage().nbytes() == 0 ||
        !values.is_floating_point()) {
      continue;
    }
    const at::Tensor sample = SampleOf(values, 64).cpu();
    const double* numbers = sample.const_data_ptr<double>();
    const auto distinct = std::set(numbers, numbers + sample.numel()).size();
    if (2 * distinct <= sample.numel() || distinct == 1) continue;
    const bool may_be_tied = weight.dim() > 1 && weight.requires_grad() &&
                             (account.WasReached(weight) || IsSubclass(weight));
    const size_t hash = std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(numbers), sample.nbytes()});
    for (const std::string& field :
         {absl::StrCat(account.StageOf(weight)),
          absl::StrCat(absl::StrJoin(weight.sizes(), "x"), "/", hash),
          account.LeafOf(weight).kind,
          absl::StrFormat("%d/%p", getpid(), weight.unsafeGetTensorImpl()),
          std::string(may_be_tied ? "yes" : ""), account.NameOf(weight)}) {
      text.append(field).push_back('\0');
    }
  }
  return text;
}

struct Place {
  const Print& print() const { return (*stage)[index]; }
  // The values of the weight `offset` further on, or nothing.
  std::string Beside(int offset) const {
    const size_t other = index + offset;
    return other < stage->size() ? (*stage)[other][kValues] : "";
  }

  const std::vector<Print>* stage;
  int index;
};

// Layers that were copied, or drawn from one seed, are equal all along.
bool AreClones(const Place& a, const Place& b) {
  if (a.print()[kKind] != b.print()[kKind]) return false;
  return (a.stage->size() == 1 && b.stage->size() == 1) ||
         std::ranges::any_of(std::array{-1, 1}, [&](int offset) {
           return !a.Beside(offset).empty() &&
                  a.Beside(offset) == b.Beside(offset);
         });
}

}  // namespace

absl::Status CheckForgottenTies(const Account& account, Transport& pipeline,
                                Streams& streams) {
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> texts,
      AllGather(Fingerprints(account), pipeline, streams));
  std::map<std::string, std::vector<Print>> stages;
  for (const std::string& text : texts) {
    const std::vector<std::string> fields =
        absl::StrSplit(text, absl::ByChar('\0'));
    for (auto next = fields.begin(); fields.end() - next >= kNumFields;
         next += kNumFields) {
      stages[next[kStage]].emplace_back(next, next + kNumFields);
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
    for (const Place& b : places) {
      // A matrix that one stage has twice is a clone's.
      if (b.stage == a.stage && b.index != a.index) break;
      if (b.stage == a.stage || a.print()[kObject] == b.print()[kObject] ||
          AreClones(a, b) ||
          (places.size() > 2 && a.print()[kKind] == b.print()[kKind])) {
        continue;
      }
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s and %s hold the same values, and would train apart; list both "
          "in `tied` if the model shares them, or turn check_ties off",
          a.print()[kName], b.print()[kName]));
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
