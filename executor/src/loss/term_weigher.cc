#include "executor/src/loss/term_weigher.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

#include "executor/src/loss/empty_mean.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/op_shape.h"
#include "executor/src/run/pinned.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Any more count as no means.
constexpr size_t kMostKinds = 128;

MeanTerm Counted(const Term& term) {
  return WithCounts({.means = {term.mean.value()}}).means[0];
}

// Replicas that differ must not differ in the size of a collective.
absl::StatusOr<at::Tensor> MeanOf(const at::Tensor& own, int64_t most,
                                  TermWeigher::Average average) {
  const at::Tensor all = at::constant_pad_nd(own, {0, most - own.numel()});
  PIPELOOM_RETURN_IF_ERROR(average(all));
  return all.slice(0, 0, own.numel());
}

bool DependsOnBatch(const Term& term, const LossCall& seen) {
  return term.number.grad_fn() && DependsOnBatch(term.number, seen.first_nodes);
}

}  // namespace

bool TermWeigher::IsLoose(const Term& term, const LossCall& seen,
                          const Call& call) const {
  if (term.scale == 0 && !term.mean) return false;
  return call.training && term.number.requires_grad()
             ? DependsOnBatch(term, seen)
             : term.is_reduced;
}

bool TermWeigher::HasLooseTerm(const LossCall& seen, const Call& call) const {
  // One of 0 may stand in for a mean over nothing.
  return std::ranges::any_of(terms_, [&](const Term& term) {
    return !term.mean && IsLoose(term, seen, call) &&
           term.Value(device_).item<double>() != 0;
  });
}

bool TermWeigher::Suits(const LossCall& seen, const Call& call) const {
  const std::optional<MaskWatch>& masks = seen.watch.value().masks();
  if (!masks) return false;
  // They could not agree on it.
  if (call.training && num_replicas_ > 1 && !weigher_.awaits_replicas())
    return false;
  std::set<std::tuple<std::string, int64_t, const void*>> counts;
  bool is_surely_mean = false;
  for (const Term& term : terms_) {
    if (!term.mean || !IsLoose(term, seen, call)) continue;
    counts.emplace(term.mask ? term.mask->name : "", term.mean->ignore_index,
                   term.mean->class_weights.unsafeGetTensorImpl());
    is_surely_mean |= term.mask || !term.mean->first_divisor;
  }
  // Other microbatches may have terms that this one has found no labels for.
  return counts.size() > 1 ||
         (is_surely_mean && masks->has_been_tested() && num_replicas_ == 1);
}

void TermWeigher::BeginCall(const LossCall& seen, const Call& call) {
  const auto is_known = [&](const Term& term) {
    return term.mask && known_.contains(term.name);
  };
  const auto has_mean = [](const Term& term) { return term.mean.has_value(); };
  // A loss with no mean may have left all its terms out.
  const bool as_before =
      is_used_ && (call.training || std::ranges::any_of(terms_, is_known) ||
                   std::ranges::none_of(terms_, has_mean));
  const bool stands_aside =
      call.training && std::exchange(stands_aside_, false);
  // One weight may still be right for all of a loss that has a loose term.
  is_on_ = !stands_aside && (as_before || Suits(seen, call)) &&
           !HasLooseTerm(seen, call);
  branches_ = {};
  is_pooled_ = false;
  kinds_.clear();
  if (!is_on_) return;
  is_used_ |= call.training;
  began_with_guess_ = weigher_.is_guess();
  first_loose_ = added_alike_ = at::Tensor();
  // A mask's name changes with a threshold that is annealed.
  if (call.training && known_.size() > kMostKinds / 2) known_.clear();
  kinds_ = known_;
  Kind& rest = kinds_[""];
  rest.growth = Growth::kRows;
  Count(rest, call);
}

double TermWeigher::SizeOf(Growth growth, int microbatch) const {
  const double rows = weigher_.count(Basis::kRows, microbatch);
  return growth == Growth::kRows
             ? rows
             : weigher_.count(Basis::kElements, microbatch) -
                   (growth == Growth::kShiftedElements ? rows : 0);
}

void TermWeigher::Count(Kind& kind, const Call& call, double times) const {
  std::vector<double> sizes;
  Tensors counts;
  for (int index = 0; index < call.active; ++index) {
    sizes.push_back(kind.mask ? 0 : times * SizeOf(kind.growth, index));
    if (!kind.mask) continue;
    // If that microbatch has the term all the same, its divisor is refused.
    const at::Tensor count = kind.mask->Count(call.microbatch(index));
    counts.push_back(
        NumberOn(device_, count.defined() ? count : at::zeros({})));
  }
  kind.counts = kind.mask ? at::stack(counts) : FromHost(sizes, device_);
  kind.total = kind.counts.sum();
  kind.values.resize(call.active);
  kind.divisors.emplace(call.active, audit_);
}

bool TermWeigher::MayLearn() const {
  return !is_pooled_ && kinds_.size() < kMostKinds;
}

void TermWeigher::Learn(const Term& term, const LossCall& seen,
                        const Call& call) {
  if (KindOf(term) != nullptr || !MayLearn()) return;
  Kind& kind = kinds_[term.name];
  kind.mask = term.mask;
  if (call.training) kind.is_constant = !DependsOnBatch(term, seen);
  const MeanTerm mean = Counted(term);
  const auto size = [&] { return SizeOf(kind.growth, seen.microbatch); };
  while (!term.mask && kind.growth != Growth::kRows &&
         std::fmod(mean.count, size()) != 0) {
    kind.growth = kind.growth == Growth::kElements ? Growth::kShiftedElements
                                                   : Growth::kRows;
  }
  if (call.training)
    known_[term.name] = {kind.mask, kind.growth, kind.is_constant};
  if (kind.is_constant) return;
  Count(kind, call, size() > 0 ? mean.count / size() : 0);
}

const TermWeigher::Kind* TermWeigher::KindOf(const Term& term) const {
  const auto found = kinds_.find(term.name);
  return term.mean && found != kinds_.end() && found->second.counts.defined()
             ? &found->second
             : nullptr;
}

void TermWeigher::Read(const LossCall& seen, const Call& call) {
  terms_ = seen.watch.value().TermsOf(seen.loss);
  loose_.reset();
  call_ = &call;
  if (losses_seen_ == 0) BeginCall(seen, call);
  if (!is_on_) return;
  for (const Term& term : terms_) {
    if (term.mean) Learn(term, seen, call);
    if (KindOf(term) != nullptr || !IsLoose(term, seen, call)) continue;
    const at::Tensor value = term.Value(device_);
    loose_ = loose_.defined() ? loose_ + value : value;
  }
}

size_t TermWeigher::CountOfBatch() const {
  return std::ranges::count_if(terms_, [](const Term& term) {
    return term.is_reduced && term.scale != 0;
  });
}

absl::Status TermWeigher::Abandon() {
  if (!is_on_) return absl::OkStatus();
  if (losses_seen_ > 0 || !began_with_guess_)
    return AskForReduction(
        "it is a sum in some microbatches and not in others");
  is_on_ = is_used_ = false;
  known_.clear();
  return absl::OkStatus();
}

at::Tensor TermWeigher::AsMeanOverRows(const std::vector<Term>& terms,
                                       absl::Span<const int> microbatches) {
  const auto share = [&](const Kind& kind) {
    at::Tensor count = at::zeros_like(kind.total);
    for (const int index : microbatches) count += kind.counts[index];
    return count / kind.counts.sum();
  };
  const at::Tensor of_rows = share(kinds_.at(""));
  branches_.AddTrial(std::ranges::count_if(
      terms, [&](const Term& term) { return KindOf(term) != nullptr; }));
  Tensors values;
  for (const Term& term : terms) {
    values.push_back(term.Value(device_));
    const Kind* kind = KindOf(term);
    // A later microbatch's targets may bring a term before its own loss does.
    Kind coming = {.mask = term.mask};
    if (kind == nullptr && term.mask && MayLearn()) {
      Count(coming, *call_);
      kind = &coming;
    }
    if (kind == nullptr) continue;
    const at::Tensor factor = (share(*kind) / of_rows).nan_to_num_(0);
    values.back() = values.back().where(factor > 0, 0) * factor;
  }
  return at::stack(values).sum();
}

Parts TermWeigher::PartsOf(const std::vector<Term>& terms,
                           uint64_t first_node) const {
  std::map<std::string, at::Tensor> sums;
  for (const Term& term : terms) {
    const at::Tensor value = term.Value(device_);
    if (term.mask || term.is_for_hooks) KeepZeroGradients(value, first_node);
    if (term.is_for_hooks) term.KeepHooksFromChanging();
    at::Tensor& sum = sums[KindOf(term) != nullptr ? term.name : ""];
    sum = sum.defined() ? sum + value : value;
  }
  const auto names = sums | std::views::keys;
  const auto values = sums | std::views::values;
  return {{names.begin(), names.end()},
          at::stack(Tensors(values.begin(), values.end()))};
}

at::Tensor TermWeigher::Seed(const std::vector<std::string>& names,
                             int microbatch) const {
  Tensors shares;
  for (const std::string& name : names) {
    const Kind& kind = kinds_.at(name);
    shares.push_back(kind.counts[microbatch] / kind.total);
  }
  return at::stack(shares).nan_to_num_(0).mul_(weigher_.scale());
}

absl::Status TermWeigher::CheckSum(const Parts& parts, const LossCall& seen,
                                   const Call& call) {
  const at::Tensor zero = at::zeros_like(kinds_.at("").total);
  const at::Tensor loose = loose_.defined() ? loose_ : zero;
  // An evaluation does not show which terms are of weights alone.
  if (!first_loose_.defined()) first_loose_ = call.training ? zero : loose;
  return audit_.Require(
      at::stack({loose, first_loose_, NumberOn(device_, seen.loss),
                 parts.values.sum(), parts.values.abs().sum()}),
      [](absl::Span<const double> known) {
        if (HalvesDiffer(known.first(2), 1e-4)) {
          return AskForReduction(
              "its terms divide by different things, and one of them is no "
              "mean that can be counted or tried");
        }
        // It may have been added up in 16 bits.
        return std::abs(known[2] - known[3]) > 5e-2 * known[4]
                   ? AskForReduction("it is not the sum of its terms")
                   : absl::OkStatus();
      });
}

void TermWeigher::Record(const std::vector<Term>& terms, const LossCall& seen,
                         const Call& call) {
  std::map<std::string, BranchCheck::Mean> means;
  at::Tensor constants = at::zeros_like(kinds_.at("").total);
  for (const Term& term : terms) {
    if (term.is_gated) branches_.AddGate();
    if (KindOf(term) == nullptr) {
      if (!IsLoose(term, seen, call)) constants += term.Value(device_);
      continue;
    }
    Kind& kind = kinds_.at(term.name);
    const MeanTerm mean = Counted(term);
    BranchCheck::Mean& entry = means[term.name];
    entry = {kind.counts[seen.microbatch], term.Factor(device_)};
    if (num_replicas_ > 1) {
      entry.ratio = mean.count / entry.count;
      if (mean.factor.defined()) entry.ratio *= NumberOn(device_, mean.factor);
    }
    kind.divisors.value().Add(seen.microbatch, {mean});
    kind.divisors.value().AddDivision(seen.microbatch, term.division);
  }
  branches_.Add(means, std::move(constants));
}

absl::StatusOr<std::optional<Parts>> TermWeigher::Take(const LossCall& seen,
                                                       Extras& extras,
                                                       const Call& call) {
  const int microbatch = seen.microbatch;
  if (microbatch >= call.active) return std::nullopt;
  losses_seen_ = (losses_seen_ + 1) % call.active;
  const std::vector<Term> terms = std::exchange(terms_, {});
  has_ended_ = losses_seen_ == 0;
  if (!is_on_) return std::nullopt;
  Parts parts = PartsOf(terms, seen.first_nodes.of_stage);
  const c10::NoGradGuard no_grad;
  for (size_t index = 0; index < parts.names.size(); ++index) {
    kinds_.at(parts.names[index]).values[microbatch] =
        parts.values.detach()[static_cast<int64_t>(index)];
  }
  Record(terms, seen, call);
  if (extras.loss.defined()) {
    const at::Tensor size = NumberOn(device_, extras.loss[0]).abs();
    added_alike_ = added_alike_.defined() ? added_alike_ + size : size;
  }
  PIPELOOM_RETURN_IF_ERROR(CheckSum(parts, seen, call));
  if (losses_seen_ == 0) PIPELOOM_RETURN_IF_ERROR(EndCall(extras, call));
  return parts;
}

absl::Status TermWeigher::EndCall(Extras& extras, const Call& call) {
  const at::Tensor zero = at::zeros_like(kinds_.at("").total);
  for (auto& [name, kind] : kinds_) {
    if (kind.is_constant) continue;
    // Replicas must report the same names.
    if (!kind.divisors) {
      extras.ReportTerm(name, zero, zero);
      continue;
    }
    for (int index = 0; index < call.active; ++index) {
      if (!kind.values[index].defined()) kind.divisors->Add(index, {});
    }
    PIPELOOM_RETURN_IF_ERROR(
        kind.divisors->Compare({.on_device = kind.counts}));
    Tensors values = kind.values;
    for (at::Tensor& each : values) {
      if (!each.defined()) each = zero;
    }
    extras.ReportTerm(
        name,
        at::stack(values).where(kind.counts > 0, 0).mul_(kind.counts).sum(),
        kind.counts.sum());
  }
  return branches_.Compare(call.is_split, audit_);
}

absl::Status TermWeigher::CheckOneWeight(const Call& call) {
  const bool is_read = call.training && (is_read_ || weigher_.reads() > 0);
  const bool may_be_read = call.training && began_with_guess_;
  if (!is_read && !may_be_read && !added_alike_.defined())
    return absl::OkStatus();
  std::vector<std::string> names;
  for (const auto& [name, kind] : kinds_) {
    if (!name.empty() && std::ranges::any_of(kind.values, &at::Tensor::defined))
      names.push_back(name);
  }
  if (names.empty()) return absl::OkStatus();
  Tensors errors;
  for (int index = 0; index < call.active; ++index) {
    const at::Tensor own = Seed(names, index);
    errors.push_back(own - weigher_.Seed(index, own));
  }
  at::Tensor differ =
      at::stack(errors).abs().amax() > 1e-6 * std::abs(weigher_.scale());
  if (may_be_read && differ.item<bool>()) weigher_.DisownGuess();
  if (!is_read && !added_alike_.defined()) return absl::OkStatus();
  if (!is_read) differ &= added_alike_ > 0;
  return RefuseOneWeightIf(differ);
}

absl::Status TermWeigher::RefuseOneWeightIf(const at::Tensor& differ) {
  return AskForReductionIf(
      differ,
      "its terms divide by different things, so it has no one weight for "
      "loss_weight or for an added loss's \"loss\"",
      audit_);
}

absl::Status TermWeigher::EndForward(const Call& call, Average average) {
  if (call.training && std::exchange(awaits_replicas_, false) && is_used_)
    PIPELOOM_RETURN_IF_ERROR(Pool(call, average));
  if (!std::exchange(has_ended_, false)) return absl::OkStatus();
  if (is_pooled_) PIPELOOM_RETURN_IF_ERROR(CompareReplicas(call, average));
  return is_on_ ? CheckOneWeight(call) : absl::OkStatus();
}

// One that is off has no kinds, and takes part so that it can say so.
absl::Status TermWeigher::Pool(const Call& call, Average average) {
  is_pooled_ = true;
  const at::Tensor zero = at::zeros({}, at::dtype(at::kDouble).device(device_));
  std::string names;
  Tensors totals = {zero};
  for (auto& [name, kind] : kinds_) {
    if (kind.mask && !kind.is_constant && !kind.counts.defined())
      Count(kind, call);
    names += name + '\n';
    totals.push_back(kind.total.defined() ? kind.total : zero);
  }
  const auto digest =
      static_cast<double>(std::hash<std::string>()(names) % (1 << 24));
  totals[0] = zero + digest;
  PIPELOOM_ASSIGN_OR_RETURN(const at::Tensor means,
                            MeanOf(at::stack(totals), kMostKinds + 2, average));
  int64_t place = 0;
  for (Kind& kind : kinds_ | std::views::values) kind.total = means[++place];
  return audit_.Require(
      means.slice(0, 0, 1), [digest](absl::Span<const double> known) {
        return IsNear(known[0], digest, 1e-12) ? absl::OkStatus()
                                               : RefuseOtherDivisors();
      });
}

absl::Status TermWeigher::CompareReplicas(const Call& call, Average average) {
  constexpr int64_t kSize = (kMostKinds + 1) * BranchCheck::kFiguresPerName;
  at::Tensor own = at::zeros({1}, at::dtype(at::kDouble).device(device_));
  std::map<std::string, at::Tensor> counts;
  for (auto& [name, kind] : kinds_) {
    if (kind.mask && !kind.counts.defined()) Count(kind, call);
    counts[name] = (kind.counts.defined() ? kind : kinds_.at("")).counts.sum();
  }
  if (is_on_) own = branches_.Summary(counts);
  PIPELOOM_ASSIGN_OR_RETURN(const at::Tensor means,
                            MeanOf(own, kSize, average));
  if (!is_on_) return absl::OkStatus();
  // A step's seeds have shown that already.
  if (!call.training && added_alike_.defined()) {
    PIPELOOM_RETURN_IF_ERROR(RefuseOneWeightIf(
        BranchCheck::SharesDiffer(own, means) & (added_alike_ > 0)));
  }
  return audit_.Require(
      at::cat({own, means}),
      [is_gated = branches_.is_gated()](absl::Span<const double> known) {
        return BranchCheck::Judge(known.first(known.size() / 2),
                                  known.last(known.size() / 2), is_gated);
      });
}

}  // namespace pipeloom::internal
