#include "executor/src/loss/loss_examiner.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/loss/basis_of.h"
#include "executor/src/loss/divisors.h"
#include "executor/src/rows/row_marks.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// A trial of those would take memory that a trainer may miss.
bool AreLarge(const Tensors& outputs) {
  return std::ranges::any_of(outputs, [](const at::Tensor& each) {
    return each.defined() && each.numel() > 1 << 16;
  });
}

// Waits for the device.
std::pair<Fit, std::string> JudgeNow(const TrialResult& result,
                                     const at::Tensor& weights) {
  const auto [figures, judge] = result.Compare(weights);
  const at::Tensor here = figures.cpu();
  const absl::Span<const double> known(here.const_data_ptr<double>(),
                                       here.numel());
  return {judge.FitOf(known), judge.Describe(known)};
}

}  // namespace

at::Tensor LossExaminer::WeightsOf(const TrialResult& result,
                                   Basis basis) const {
  const at::TensorOptions float64 = result.both.value.options();
  if (basis == Basis::kSum) return at::ones({2}, float64);
  if (trial_.has_terms()) basis = Basis::kRows;
  const auto weight = [&](int index) {
    return weigher_.on_device() && !trial_.has_terms()
               ? weigher_.device_counts()[index]
               : at::full({}, weigher_.count(basis, index), float64);
  };
  const at::Tensor weights = at::stack(
      {weight(result.microbatches[0]), weight(result.microbatches[1])});
  return weights / weights.sum();
}

absl::StatusOr<TrialResult> LossExaminer::Try(const LossCall& seen,
                                              Partner partner,
                                              const Call& call) {
  const Account::Shield shield(account_);
  if (partner == Partner::kPrevious && weigher_.is_lone())
    partner = Partner::kMadeUp;
  absl::StatusOr<TrialResult> result = trial_.Run(seen, partner, call);
  if (result.ok()) return result;
  return AskForReduction(
      absl::StrCat("no graph shows that, and on twice the rows it fails (",
                   result.status().message(), ")"));
}

absl::Status LossExaminer::TryAlone(const LossCall& seen, const Call& call) {
  const double value = trial_.ValueOf(seen);
  if (weigher_.count(Basis::kLabels, seen.microbatch) == 0 &&
      !trial_.has_terms() && !std::isnormal(value))
    return absl::OkStatus();
  if (!std::isfinite(value)) return TryEmpty(seen, call);
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result,
                            Try(seen, Partner::kItself, call));
  const auto [mean, how] = JudgeNow(result, WeightsOf(result, Basis::kRows));
  const Fit sum = JudgeNow(result, WeightsOf(result, Basis::kSum)).first;
  if (std::max(mean, sum) == Fit::kBad) return AskForReduction(how);
  if (mean == sum) {
    // A lone row less its mean is 0, and so is that row twice.
    const auto beside = Try(seen, Partner::kMadeUp, call);
    if (beside.ok() && std::ranges::all_of(kLikeliest, [&](Basis basis) {
          return JudgeNow(*beside, WeightsOf(*beside, basis)).first ==
                 Fit::kBad;
        })) {
      return AskForReduction(
          JudgeNow(*beside, WeightsOf(*beside, Basis::kRows)).second);
    }
    // The gradient of a fused function need not be 0 where its value is.
    if (!result.both.gradients.is_whole) weigher_.RelyOnGuess();
    return absl::OkStatus();
  }
  kind_ = sum > mean ? LossShape::Kind::kSum : LossShape::Kind::kMean;
  return absl::OkStatus();
}

absl::Status LossExaminer::TryEmpty(const LossCall& seen, const Call& call) {
  if (std::isfinite(trial_.ValueOf(seen))) return absl::OkStatus();
  const auto twice = Try(seen, Partner::kItself, call);
  if (!twice.ok() || !std::isfinite(twice->both.value.item<double>()) ||
      std::isfinite(twice->parts[1].value.item<double>()))
    return absl::OkStatus();
  return AskForReduction(
      "it is NaN or a mean over nothing, but not on the same rows twice, so it "
      "pairs rows with each other, and no reduction gives the whole batch's "
      "loss");
}

absl::Status LossExaminer::TryIdle(const LossCall& seen) {
  const Account::Shield shield(account_);
  const absl::StatusOr<TrialLoss> alone = trial_.Alone(seen);
  return alone.ok() ? RequireIdle(*alone, at::ones({}, at::kBool))
                    : absl::OkStatus();
}

absl::Status LossExaminer::RequireIdle(const TrialLoss& loss,
                                       const at::Tensor& is_empty) {
  return AskForReductionIf(loss.reach.gt(0) & is_empty,
                           "a microbatch has no labels or an empty mask, and "
                           "yet a gradient, which would weigh nothing",
                           audit_);
}

absl::Status LossExaminer::TryBeside(const LossCall& seen, Partner partner,
                                     const Call& call) {
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result, Try(seen, partner, call));
  const Account::Shield shield(account_);
  const absl::Status faithful = trial_.CheckIsFaithful(result, seen);
  if (!faithful.ok())
    return AskForReduction(absl::StrCat("in a trial, ", faithful.message()));
  return Judge(result);
}

absl::Status LossExaminer::Judge(const TrialResult& result) {
  const at::Tensor weights = WeightsOf(result, weigher_.basis());
  // A pair with a NaN shows nothing else.
  PIPELOOM_RETURN_IF_ERROR(
      RequireIdle(result.parts[1], weights[1].gt(0).logical_not_()));
  const auto compared = result.Compare(weights);
  return audit_.Require(compared.first, [judge = compared.second](
                                            absl::Span<const double> known) {
    return judge.FitOf(known) == Fit::kBad
               ? AskForReduction(judge.Describe(known))
               : absl::OkStatus();
  });
}

absl::Status LossExaminer::TryAgain() {
  const Account::Shield shield(account_);
  const auto repeat = trial_.RepeatPrevious();
  if (!repeat.ok()) return absl::OkStatus();
  // An accelerator may add the same numbers up in another order.
  const double tolerance =
      repeat->has_other_recipe || repeat->values.is_cpu() ? 0 : 1e-3;
  return audit_.Require(
      repeat->values, [tolerance](absl::Span<const double> values) {
        if (!HalvesDiffer(values, tolerance)) return absl::OkStatus();
        return AskForReduction(absl::StrFormat(
            "for the same rows it gives %.9g and a microbatch later %.9g, as "
            "if it counted its calls where stage_context().step would count "
            "steps, or kept other state",
            values[0], values[1]));
      });
}

bool LossExaminer::IsSuspect(const LossCall& seen, const LossShape& shape,
                             const Call& call) {
  const Recipe recipe = seen.watch.value().RecipeOf(seen.loss);
  // A statistic is often left out for a lone row: one of a further target, such
  // as advantages, or of a few scores. A target with several entries for each
  // row has some order.
  const Tensors& targets = call.microbatch(seen.microbatch).targets;
  if (recipe.is_plain &&
      (weigher_.count(Basis::kRows, seen.microbatch) > 1 ||
       (targets.size() < 2 && AreLarge(seen.outputs))) &&
      !(HasLongerTarget(call, seen.microbatch) &&
        RowsOf(seen.outputs) != RowsOf(targets)))
    return false;
  if (const auto known = suspects_.find(recipe.magnitudes);
      known != suspects_.end())
    return known->second;
  if (!std::isfinite(trial_.ValueOf(seen))) return false;
  const Basis basis =
      weigher_.is_guess()
          ? BasisOf(shape, weigher_, seen.microbatch, call).first
          : weigher_.basis();
  // With nothing else against it, it need not work on other rows.
  const auto result = Try(seen, Partner::kMadeUp, call);
  return suspects_[recipe.magnitudes] =
             result.ok() &&
             JudgeNow(*result, WeightsOf(*result, basis)).first == Fit::kBad;
}

bool LossExaminer::IsMean(const LossCall& seen, const Call& call) {
  const auto twice = Try(seen, Partner::kItself, call);
  return twice.ok() &&
         JudgeNow(*twice, WeightsOf(*twice, Basis::kRows)).first == Fit::kWell;
}

bool LossExaminer::AveragesRows(const LossCall& seen, LossShape shape,
                                const Call& call) {
  shape.kind = LossShape::Kind::kMean;
  const Basis basis = BasisOf(shape, weigher_, seen.microbatch, call).first;
  const bool may_loop = shape.means.size() > 1 ||
                        seen.watch.value().branches().BranchOf(seen.loss);
  // As in `sum(loss / count for ...) / len(rows)`.
  const bool divides_each =
      shape.means.size() > 1 && shape.means[0].factor.defined() &&
      shape.means[0].count == weigher_.count(Basis::kRows, seen.microbatch);
  const auto density = [&](int index) {
    return weigher_.count(basis, index) / weigher_.count(Basis::kRows, index);
  };
  std::optional<int> unlike;
  for (int index = 0; index < call.active && !unlike; ++index) {
    if (density(index) != density(seen.microbatch)) unlike = index;
  }
  // Without that, any pair would fit both.
  const bool is_told = basis > Basis::kElements && unlike;
  const bool may_tell = basis > Basis::kElements ? divides_each : may_loop;
  const bool is_lone = weigher_.count(Basis::kRows, seen.microbatch) == 1;
  if (!is_told && !may_tell && !is_lone) return false;
  const Account::Shield shield(account_);
  const auto result = trial_.Run(seen, Partner::kMadeUp, call, unlike);
  const auto fit = [&](Basis each) {
    return JudgeNow(*result, WeightsOf(*result, each)).first;
  };
  if (!result.ok() || fit(Basis::kRows) != Fit::kWell) return false;
  const bool loops =
      result->both.recipe.outline != result->parts[1].recipe.outline;
  const bool divides_more =
      result->both.num_divisions > std::max({1, result->parts[0].num_divisions,
                                             result->parts[1].num_divisions});
  if (!is_told) return may_tell ? loops : divides_more;
  // One count of the data may be in proportion to the rows by chance.
  return fit(basis) == Fit::kBad &&
         (loops || !seen.watch.value().DivisionOf(seen.loss).by_statistic);
}

absl::StatusOr<LossExaminer::Refutation> LossExaminer::Refute(
    const LossCall& seen, Partner partner, const Call& call) {
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result, Try(seen, partner, call));
  Refutation found;
  const bool has_value = std::isnormal(result.parts[1].value.item<double>());
  const bool pair_has_value = std::isnormal(result.both.value.item<double>());
  for (const Basis basis : kLikeliest) {
    const int index = static_cast<int>(basis);
    const auto [fit, how] = JudgeNow(result, WeightsOf(result, basis));
    found.is_of_a_pair |=
        fit != Fit::kUnknown && result.microbatches[0] != seen.microbatch;
    // A target of zeros need be no mask.
    found.refuted[index] =
        fit < Fit::kWell || (basis == Basis::kMask && fit == Fit::kUnknown &&
                             weigher_.totals()[index] <= 0);
    found.nearly[index] = fit == Fit::kNearly;
    if (fit == Fit::kBad) found.why = how;
    const auto is_empty = [&](int microbatch) {
      return basis != Basis::kSum && weigher_.count(basis, microbatch) == 0;
    };
    if (is_empty(seen.microbatch) &&
        (has_value || (pair_has_value && is_empty(result.microbatches[0])))) {
      found.refuted[index] = true;
      if (found.why.empty())
        found.why = "it is not 0 where there is nothing to count";
    }
  }
  if (found.why.empty()) found.why = "its evaluations fit no one count";
  return found;
}

}  // namespace pipeloom::internal
