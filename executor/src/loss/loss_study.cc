#include "executor/src/loss/loss_study.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Waits for the device.
double DivisorOf(const MeanTerm& term) {
  return term.count * (term.factor.defined() ? term.factor.item<double>() : 1);
}

// Whether a cross entropy counts the batch's `own` labels from the second on.
bool AreShifted(const at::Tensor& given, const at::Tensor& own) {
  return given.defined() && own.defined() && own.dim() > 1 &&
         given.numel() % own.size(0) == 0 && given.numel() > own.size(0) &&
         given.reshape({own.size(0), -1})
             .slice(1, 0, own.size(1) - 1)
             .ge(0)
             .equal(own.flatten(1).slice(1, 1).to(given.options()).ge(0));
}

std::string Describe(const TrialResult& result, int microbatch,
                     absl::Span<const double> losses) {
  if (result.first == microbatch) {
    return absl::StrFormat("with every row twice it goes from %g to %g",
                           losses[0], losses[2]);
  }
  return absl::StrFormat(
      "it gives %g and %g for microbatches %d and %d, and %g for both",
      losses[0], losses[1], result.first, microbatch, losses[2]);
}

// The rows stand in for a divisor that cannot be seen.
std::vector<MeanTerm> TermsOf(LossShape& shape, double rows) {
  if (shape.kind == LossShape::Kind::kSum || !shape.means.empty())
    return std::move(shape.means);
  return {{.count = rows, .is_assumed = true}};
}

// An empty microbatch shows nothing, and nor does an overflow.
bool AreFinite(absl::Span<const double> values) {
  return std::isfinite(std::reduce(values.begin(), values.end()));
}

// In the order in which they are supposed.
constexpr std::array kLikeliest = {Basis::kLabels, Basis::kShiftedLabels,
                                   Basis::kElements, Basis::kRows, Basis::kSum};

// One microbatch's divisor of one term, as far as the host knows it.
struct Divisor {
  int microbatch;
  int term;
  double count;
  double precision;
  bool has_factor;
  // The loss shows none, and the rows stand in.
  bool is_assumed;
};

// Returns the first term's divisor for each thing counted, if all of a term's
// divisors are in proportion to `counts`. That must be 1 if `exact`.
absl::StatusOr<std::optional<double>> CommonRatio(
    const std::vector<Divisor>& divisors, absl::Span<const double> factors,
    absl::Span<const double> counts, bool exact) {
  std::map<int, double> ratios;
  if (exact) ratios[0] = 1;
  for (const Divisor& each : divisors) {
    const double divisor = each.count * (each.has_factor ? factors[0] : 1);
    if (each.has_factor) factors.remove_prefix(1);
    const double count = counts[each.microbatch];
    // A divisor is often kept from being 0.
    if (count == 0
            ? divisor <= 1
            : IsNear(ratios.emplace(each.term, divisor / count).first->second,
                     divisor / count, each.precision)) {
      continue;
    }
    if (each.is_assumed) {
      return AskForReduction(
          "its graph shows no divisor, and some rows have more labels or "
          "elements than others");
    }
    return AskForReduction(absl::StrFormat(
        "in microbatch %d it divides by %g, where it has %g rows, elements or "
        "labels, and elsewhere the proportion is another",
        each.microbatch, divisor, count));
  }
  return ratios.contains(0) ? std::optional(ratios[0]) : std::nullopt;
}

}  // namespace

absl::Status AskForReduction(const std::string& why) {
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot tell how the loss function would weigh the whole batch: ", why,
      ". Set `reduction`: \"mean\" for a mean over rows, \"token_mean\" for "
      "one over the labels that are not negative, with `count` if it shifts, "
      "masks or weighs them in any other way, \"total\" for a sum, "
      "\"per_token\" or \"microbatch_mean\""));
}

LossStudy::LossStudy(const ExecutorOptions& options, int num_microbatches,
                     int num_replicas, Weigher& weigher, Account& account,
                     Audit& audit)
    : options_(options),
      num_replicas_(num_replicas),
      weigher_(weigher),
      account_(account),
      audit_(audit),
      observed_(num_microbatches) {}

Doubt LossStudy::DoubtOfNumbers(const LossShape& shape, int microbatch,
                                const Tensors& outputs) const {
  const auto is_count = [&](double number, double precision = 1e-4) {
    return std::ranges::any_of(kLikeliest, [&](Basis basis) {
      return basis != Basis::kSum &&
             IsNear(number, count(basis, microbatch), precision);
    });
  };
  if (shape.kind == LossShape::Kind::kSum) {
    // A half makes the mean of two.
    const bool halved = std::ranges::count(shape.multipliers, 0.5) > 0;
    return halved && is_count(2) ? Doubt::kGrave : Doubt::kNone;
  }
  // A mean times its count is a sum.
  Doubt doubt = std::ranges::any_of(shape.multipliers, is_count)
                    ? Doubt::kSlight
                    : Doubt::kNone;
  // So is a sum over a constant.
  for (const MeanTerm& term : shape.means) {
    if (!term.first_divisor) continue;
    const bool counts =
        term.factor.defined()
            ? is_count(term.factor.item<double>(), term.precision) ||
                  is_count(DivisorOf(term), term.precision)
            : is_count(term.count) || is_count(*term.first_divisor) ||
                  (!outputs.empty() && outputs[0].defined() &&
                   term.count == static_cast<double>(outputs[0].numel()));
    if (!counts && &term == shape.means.data()) return Doubt::kGrave;
    if (!counts) doubt = Doubt::kSlight;
  }
  return doubt;
}

std::pair<Basis, bool> LossStudy::BasisOf(const LossShape& shape,
                                          int microbatch,
                                          const Call& call) const {
  using enum Basis;
  if (shape.kind == LossShape::Kind::kSum) return {kSum, false};
  if (shape.means.empty()) return {kLabels, false};
  const MeanTerm& term = shape.means[0];
  auto order = term.factor.defined() || term.over_selection
                   ? std::array{kLabels, kShiftedLabels, kElements, kRows}
                   : std::array{kElements, kRows, kLabels, kShiftedLabels};
  if (AreShifted(term.labels, LabelsOf(call.microbatch(microbatch))))
    std::swap(order[0], order[1]);
  const auto find = [&](double number) {
    return std::ranges::find_if(order, [&](Basis basis) {
      return IsNear(number, count(basis, microbatch), term.precision);
    });
  };
  const auto* found = find(DivisorOf(term));
  const bool is_exact = found != order.end();
  if (!is_exact && term.first_divisor > 0) found = find(*term.first_divisor);
  return {found != order.end() ? *found : order[0], is_exact};
}

absl::StatusOr<TrialResult> LossStudy::Try(const LossCall& seen) {
  const Account::Shield shield(account_);
  absl::StatusOr<TrialResult> result =
      trial_.Run(options_.loss, seen.loss, seen.outputs);
  if (result.ok()) return result;
  return AskForReduction(
      absl::StrCat("no graph shows that, and on twice the rows it fails (",
                   result.status().message(), ")"));
}

absl::Status LossStudy::TryAlone(const LossCall& seen) {
  const auto once = seen.loss.item<double>();
  if (!std::isfinite(once)) return absl::OkStatus();
  if (once == 0) {
    // Its gradient need not be 0.
    if (count(Basis::kLabels, seen.microbatch) > 0) weigher_.RelyOnGuess();
    return absl::OkStatus();
  }
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result, Try(seen));
  const std::array<double, 3> losses = result.Fetch();
  const bool sums = result.Fits(losses, 1, 1);
  if (!sums && !result.Fits(losses, 1, 0))
    return AskForReduction(Describe(result, seen.microbatch, losses));
  tried_kind_ = sums ? LossShape::Kind::kSum : LossShape::Kind::kMean;
  was_tried_in_this_step_ = true;
  return absl::OkStatus();
}

absl::Status LossStudy::TryWithPrevious(const LossCall& seen) {
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result, Try(seen));
  const auto weight = [&](int index) {
    return weigher_.on_device() ? weigher_.device_counts()[index]
                                : at::full({}, count(weigher_.basis(), index),
                                           result.losses.options());
  };
  const at::Tensor weights =
      at::stack({weight(result.first), weight(seen.microbatch)});
  return audit_.Require(
      at::cat({result.losses, weigher_.is_mean() ? weights / weights.sum()
                                                 : at::ones_like(weights)}),
      [=, microbatch = seen.microbatch](absl::Span<const double> known) {
        return !AreFinite(known) || result.Fits(known, known[3], known[4])
                   ? absl::OkStatus()
                   : AskForReduction(Describe(result, microbatch, known));
      });
}

bool LossStudy::Watches(const Call& call, int microbatch) const {
  return options_.reduction == Reduction::kAuto && options_.loss &&
         (observed_.size() > 1 || num_replicas_ > 1) &&
         (!call.training || weigher_.is_guess() || microbatch == 0);
}

absl::Status LossStudy::Observe(const LossCall& seen, const Call& call) {
  if (options_.reduction != Reduction::kAuto) return absl::OkStatus();
  if (seen.reaches.of_weights > 0 && !weigher_.was_read() &&
      weigher_.Peek(seen.microbatch) != 1) {
    return AskForReduction(
        "it runs a backward of its own into weights, and has not asked for "
        "loss_weight");
  }
  if (observed_.size() == 1 && num_replicas_ == 1) return absl::OkStatus();
  const c10::NoGradGuard no_grad;
  stage_gives_a_number_ =
      std::ranges::any_of(seen.outputs, [&](const at::Tensor& output) {
        return output.defined() && output.dim() == 0;
      });
  if (!call.training) return ObserveEvaluation(seen, call);
  return seen.loss.grad_fn() ? ObserveTraining(seen, call) : absl::OkStatus();
}

bool LossStudy::Recount(const LossShape& shape, int microbatch,
                        const Call& call) {
  if (shape.means.empty()) return true;
  const MeanTerm& term = shape.means[0];
  if (term.over_labels)
    weigher_.Recount(term.ignore_index, term.class_weights, call);
  return DivisorOf(term) != 0 &&
         !(term.factor.defined() && count(Basis::kLabels, microbatch) == 0);
}

absl::Status LossStudy::ObserveTraining(const LossCall& seen,
                                        const Call& call) {
  const int microbatch = seen.microbatch;
  const bool is_guess = weigher_.is_guess();
  LossShape shape =
      ReadLoss(seen.loss, seen.first_nodes, call.microbatch(microbatch).targets,
               is_guess || microbatch == 0);
  if (shape.kind == LossShape::Kind::kUnsure) {
    return AskForReduction(
        "it is neither a mean nor plainly a sum over its microbatch");
  }
  if (shape.pairs_rows) {
    return AskForReduction(
        "it compares rows with each other, as a contrastive loss does, and "
        "sees only those of one microbatch");
  }
  if (is_guess) {
    if (!Recount(shape, microbatch, call)) return absl::OkStatus();
    shape.doubt =
        std::max(shape.doubt, DoubtOfNumbers(shape, microbatch, seen.outputs));
  }
  if (seen.watch != nullptr && seen.watch->last_statistic() >= shape.first_node)
    shape.doubt = Doubt::kGrave;
  const bool can_try = !shape.in_stage && seen.reaches.with_effects == 0 &&
                       LossTrial::IsPossible(seen.loss, seen.outputs);
  if (shape.doubt == Doubt::kGrave && !can_try) {
    return AskForReduction(
        "its graph leaves that open, and a loss that the stage computes, that "
        "is of DTensors or whose own backward runs hooks cannot be tried on "
        "more rows");
  }
  const bool was_tried = tried_kind_.has_value();
  if (shape.doubt != Doubt::kNone && can_try && !was_tried) {
    PIPELOOM_RETURN_IF_ERROR(TryAlone(seen));
    if (!tried_kind_) return absl::OkStatus();
  }
  shape.kind = tried_kind_.value_or(shape.kind);
  const bool sums = shape.kind == LossShape::Kind::kSum;
  if (weigher_.is_guess()) {
    const auto [basis, is_exact] = BasisOf(shape, microbatch, call);
    weigher_.Settle(basis, is_exact);
  }
  if (sums != weigher_.is_total()) {
    return AskForReduction(
        "it is a sum in some microbatches and not in others");
  }
  // A way between rows may have carried nothing so far, as behind a factor that
  // is warmed up from 0.
  was_tried_in_this_step_ |= was_tried && shape.doubt != Doubt::kNone;
  // A divisor that cannot be seen may come to matter, as when padding starts.
  const bool is_blind = !sums && shape.means.empty();
  if (was_tried && can_try && (is_blind || was_tried_in_this_step_))
    PIPELOOM_RETURN_IF_ERROR(TryWithPrevious(seen));
  observed_[microbatch] = TermsOf(shape, count(Basis::kRows, microbatch));
  return absl::OkStatus();
}

bool LossStudy::BasesAgree(const Call& call) const {
  const auto share = [&](Basis basis, int index) {
    if (basis == Basis::kSum) return 1.0;
    const double total = weigher_.totals()[static_cast<int>(basis)];
    return total > 0 ? count(basis, index) / total : 0;
  };
  if (ruled_out_.count() + 1 == ruled_out_.size()) return true;
  // Among replicas a lone microbatch's sum and mean count differently.
  if (num_replicas_ > 1 && !ruled_out_[static_cast<int>(Basis::kSum)])
    return false;
  for (const Basis basis : kLikeliest) {
    if (ruled_out_[static_cast<int>(basis)]) continue;
    for (int index = 0; index < call.active; ++index) {
      if (!IsNear(share(basis, index), share(weigher_.basis(), index), 1e-9))
        return false;
    }
  }
  return true;
}

absl::Status LossStudy::RuleOut(Bases bases, const std::string& why) {
  if (!weigher_.is_guess()) return absl::OkStatus();
  ruled_out_ |= bases;
  for (const Basis basis : kLikeliest) {
    if (ruled_out_[static_cast<int>(basis)]) continue;
    weigher_.Suppose(basis);
    return absl::OkStatus();
  }
  return AskForReduction(why);
}

absl::StatusOr<bool> LossStudy::ReadEvaluation(const LossCall& seen,
                                               const Call& call) {
  const int microbatch = seen.microbatch;
  std::optional<LossShape> shape =
      seen.watch != nullptr ? seen.watch->ShapeOf(seen.loss) : std::nullopt;
  if (!shape) return false;
  if (!weigher_.is_guess()) {
    if ((shape->kind == LossShape::Kind::kSum) != weigher_.is_total())
      return false;
  } else if (!Recount(*shape, microbatch, call)) {
    return true;
  } else if (DoubtOfNumbers(*shape, microbatch, seen.outputs) != Doubt::kNone) {
    return false;
  } else if (ruled_out_.count() + 1 < ruled_out_.size()) {
    const Basis basis = BasisOf(*shape, microbatch, call).first;
    PIPELOOM_RETURN_IF_ERROR(
        RuleOut(Bases().set().reset(static_cast<int>(basis)),
                "earlier evaluations fit other weights"));
  }
  observed_[microbatch] = std::move(shape->means);
  return true;
}

absl::Status LossStudy::ObserveEvaluation(const LossCall& seen,
                                          const Call& call) {
  if (seen.microbatch >= call.active) return absl::OkStatus();
  PIPELOOM_RETURN_IF_ERROR(RuleOut({}, "earlier evaluations fit no weights"));
  PIPELOOM_ASSIGN_OR_RETURN(const bool is_read, ReadEvaluation(seen, call));
  const bool can_try =
      !stage_gives_a_number_ && LossTrial::IsPossible(seen.loss, seen.outputs);
  if (!weigher_.is_guess())
    return !is_read && can_try ? TryWithPrevious(seen) : absl::OkStatus();
  is_unread_ |= !is_read && !can_try;
  // The first pair also shows a loss that couples its rows.
  if (!can_try || (is_read && has_evaluated_a_pair_) ||
      (call.active == 1 && BasesAgree(call)))
    return absl::OkStatus();
  return RuleOutByTrial(seen);
}

absl::Status LossStudy::RuleOutByTrial(const LossCall& seen) {
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result, Try(seen));
  const std::array<double, 3> losses = result.Fetch();
  if (!AreFinite(losses)) return absl::OkStatus();
  has_evaluated_a_pair_ |= result.first != seen.microbatch;
  Bases refuted;
  for (const Basis basis : kLikeliest) {
    double first = count(basis, result.first);
    double second = count(basis, seen.microbatch);
    const double both = first + second;
    first = basis == Basis::kSum ? 1 : first / both;
    second = basis == Basis::kSum ? 1 : second / both;
    refuted[static_cast<int>(basis)] =
        both > 0 && !result.Fits(losses, first, second);
  }
  return RuleOut(refuted, Describe(result, seen.microbatch, losses));
}

absl::Status LossStudy::Verify(const Call& call) {
  trial_.Clear();
  was_tried_in_this_step_ = false;
  const bool weights_matter =
      call.active > 1 || (options_.share_loss && options_.data_parallel);
  if (std::exchange(is_unread_, false) && weights_matter) {
    return AskForReduction(
        "the stage computes it, and this evaluation, which comes before any "
        "training, shows no plain mean or sum");
  }
  return CompareDivisors();
}

absl::Status LossStudy::CompareDivisors() {
  ratio_.reset();
  std::vector<Divisor> divisors;
  Tensors factors;
  for (int index = 0; index < observed_.size(); ++index) {
    int position = 0;
    for (const MeanTerm& term : std::exchange(observed_[index], {})) {
      Divisor& divisor = divisors.emplace_back(Divisor{
          index, position++, term.count, term.precision,
          term.factor.defined() && !term.factor.is_cpu(), term.is_assumed});
      if (divisor.has_factor) {
        factors.push_back(term.factor.to(at::kDouble).view(1));
      } else if (term.factor.defined()) {
        divisor.count *= term.factor.item<double>();
      }
    }
  }
  if (divisors.empty() || !weigher_.is_mean()) return absl::OkStatus();
  // Replicas that divide by the very count need not compare their ratios.
  const bool exact = weigher_.is_exact() && num_replicas_ > 1;
  const bool compares = !weigher_.is_exact() && num_replicas_ > 1;
  if (weigher_.on_device()) factors.push_back(weigher_.device_counts());
  at::Tensor values =
      factors.empty() ? at::empty({0}, at::kDouble) : at::cat(factors);
  if (compares) values = values.cpu();
  return audit_.Require(
      values, [=, this, on_device = weigher_.on_device(),
               counts = weigher_.counts()](absl::Span<const double> known) {
        const auto ratio =
            CommonRatio(divisors, known,
                        on_device ? known.last(counts.size()) : counts, exact);
        if (compares && ratio.ok()) ratio_ = *ratio;
        return ratio.status();
      });
}

}  // namespace pipeloom::internal
