#include "executor/src/loss/weigher.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/autograd/running.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

Basis FirstBasis(Reduction reduction) {
  switch (reduction) {
    case Reduction::kMean:
      return Basis::kRows;
    case Reduction::kAuto:
    case Reduction::kTokenMean:
      return Basis::kLabels;
    case Reduction::kTotal:
      return Basis::kSum;
    case Reduction::kSum:
    case Reduction::kPerToken:
    case Reduction::kMicrobatchMean:
      break;
  }
  return Basis::kFixed;
}

// What a microbatch is counted in: its targets, or else its labels.
Tensors TargetsOf(const Batch& batch) {
  const auto labels = batch.side.find("labels");
  return RowsOf(batch.targets) || labels == batch.side.end()
             ? batch.targets
             : Tensors{labels->second};
}

at::Tensor LabelsOf(const Batch& batch) {
  for (const at::Tensor& target : TargetsOf(batch)) {
    if (target.defined() && !IsSubclass(target) &&
        c10::isIntegralType(target.scalar_type(), /*includeBool=*/false)) {
      return target;
    }
  }
  return {};
}

bool AllEqual(const std::vector<double>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) ==
         values.end();
}

bool IsNear(double a, double b, double precision) {
  return std::abs(a - b) <= precision * std::max(a, b);
}

// Waits for the device.
double DivisorOf(const MeanTerm& term) {
  return term.count * (term.factor.defined() ? term.factor.item<double>() : 1);
}

// Whether a cross entropy was given the batch's `own` labels from the second
// on.
bool AreShifted(const at::Tensor& given, const at::Tensor& own) {
  return given.defined() && own.defined() && own.dim() > 1 &&
         given.numel() % own.size(0) == 0 && given.numel() > own.size(0) &&
         given.reshape({own.size(0), -1})
             .slice(1, 0, own.size(1) - 1)
             .equal(own.flatten(1).slice(1, 1).to(given.options()));
}

absl::StatusOr<TrialResult> Asking(absl::StatusOr<TrialResult> result) {
  if (result.ok()) return result;
  return AskForReduction(absl::StrCat(
      "its graph leaves that open, and on twice the rows it fails (",
      result.status().message(), ")"));
}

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
        "in microbatch %d it divides by %g, which is out of proportion to the "
        "%g rows, elements or labels there",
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

Weigher::Weigher(const ExecutorOptions& options, int num_microbatches,
                 int num_replicas, Audit& audit)
    : options_(options),
      size_(num_microbatches),
      num_replicas_(num_replicas),
      audit_(audit),
      basis_(FirstBasis(options.reduction)),
      is_guess_(options.reduction == Reduction::kAuto) {
  // Any basis gives a lone microbatch the weight 1.
  if (is_guess_ && size_ == 1 && num_replicas == 1) {
    basis_ = Basis::kSum;
    is_guess_ = false;
  }
}

at::Tensor Weigher::LabelCount(const Batch& batch, bool shifted) const {
  if (options_.count && !shifted) return options_.count(batch).reshape({});
  at::Tensor labels = LabelsOf(batch);
  if (!labels.defined()) return {};
  if (shifted && labels.dim() > 1) labels = labels.slice(-1, 1);
  const at::Tensor counted = labels.ge(0);
  if (ignore_index_ >= 0) counted.logical_and_(labels.ne(ignore_index_));
  if (!class_weights_.defined()) return counted.sum();
  return class_weights_.to(labels.device(), at::kDouble)
      .take(labels * counted)
      .mul_(counted)
      .sum();
}

// Where there are no labels, the elements stand in.
void Weigher::CountLabels(const Call& call, Basis basis, bool may_stay) {
  std::vector<double>& counts = counts_[Index(basis)];
  counts = counts_[Index(Basis::kElements)];
  Tensors parts;
  for (int index = 0; index < call.active; ++index) {
    parts.push_back(
        LabelCount(call.microbatch(index), basis == Basis::kShiftedLabels));
    if (!parts.back().defined()) return;
  }
  parts.resize(size_, at::zeros_like(parts[0]));
  const at::Tensor all = at::stack(parts).to(at::kDouble);
  if (may_stay && !all.is_cpu()) {
    device_counts_ = all;
    device_total_ = all.sum();
  } else {
    const at::Tensor here = all.cpu();
    std::copy_n(here.const_data_ptr<double>(), size_, counts.begin());
  }
}

void Weigher::AddUp() {
  for (int index = 0; index < kCounted; ++index)
    totals_[index] = std::reduce(counts_[index].begin(), counts_[index].end());
}

absl::StatusOr<Tally> Weigher::Count(const Call& call) {
  device_counts_ = device_total_ = at::Tensor();
  Tally tally = {.basis = basis_, .is_guess = is_guess_};
  const std::optional<double>& tokens = call.options.token_count;
  const bool per_token = options_.reduction == Reduction::kPerToken;
  if (tokens ? !per_token : per_token && call.training) {
    return absl::InvalidArgumentError(
        "token_count is needed for the reduction per token, and for no other");
  }
  if (tokens && !(std::isfinite(*tokens) && *tokens >= 0)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("token_count is %g; it must not be negative", *tokens));
  }
  if (tokens) tally.weight = *tokens > 0 ? 1 / *tokens : 0;
  if (options_.reduction == Reduction::kMicrobatchMean)
    tally.weight = 1.0 / size_;

  counts_.fill(std::vector<double>(size_));
  for (int index = 0; index < call.active; ++index) {
    const Tensors targets = TargetsOf(call.microbatch(index));
    std::optional<int64_t> rows = RowsOf(targets);
    if (!rows) rows = RowsOf(call.microbatch(index).inputs);
    if (!rows && !options_.count) return tally;
    if (rows == 0 && options_.reduction == Reduction::kMean) {
      return absl::InvalidArgumentError(
          absl::StrFormat("microbatch %d has no rows, so it has no mean loss; "
                          "reduce the losses by their sum, or per token",
                          index));
    }
    const auto first = std::ranges::find_if(targets, [](const at::Tensor& t) {
      return t.defined() && t.dim() > 0;
    });
    counts_[Index(Basis::kRows)][index] = static_cast<double>(rows.value_or(1));
    counts_[Index(Basis::kElements)][index] = static_cast<double>(
        first != targets.end() ? first->numel() : rows.value_or(1));
  }
  const bool checks = options_.reduction == Reduction::kAuto;
  const bool may_stay =
      !call.training ||
      (may_use_device_ && (is_exact_ || !checks || num_replicas_ == 1));
  for (const Basis basis : {Basis::kLabels, Basis::kShiftedLabels}) {
    // A replica may still be guessing.
    if (basis == basis_ || (checks && call.training && !may_use_device_ &&
                            (is_guess_ || num_replicas_ > 1))) {
      CountLabels(call, basis, may_stay);
    }
  }
  AddUp();
  tally.totals = totals_;
  tally.on_device = device_counts_.defined();
  tally.uneven = !tally.on_device && is_mean() && !AllEqual(counts());
  return tally;
}

void Weigher::Adopt(const Tally& tally, const Call& call, double input_rows) {
  basis_ = tally.basis;
  is_guess_ = tally.is_guess;
  on_device_ = tally.on_device;
  active_ = call.active;
  fixed_ =
      options_.reduction == Reduction::kMicrobatchMean && call.has_last_stage
          ? 1.0 / active_
          : tally.weight;
  was_read_ = guessed_wrong_ = false;
  output_rows_.reset();
  observed_.assign(size_, {});
  assumes_equal_rows_ = !tally.totals && is_mean();
  if (!tally.totals || !call.has_last_stage) {
    for (int index = 0; index < kCounted; ++index) {
      const double total = tally.totals ? (*tally.totals)[index] : input_rows;
      counts_[index].assign(active_, total / active_);
      counts_[index].resize(size_);
    }
    AddUp();
  }
  if (tally.totals) totals_ = *tally.totals;
  mean_totals_ = totals_;
}

double Weigher::HostWeight(int microbatch) const {
  if (microbatch >= active_) return 0;
  if (!is_mean()) return basis_ == Basis::kSum ? num_replicas_ : fixed_;
  const double total = mean_totals_[Index(basis_)];
  return total > 0 ? counts_[Index(basis_)][microbatch] / total : 0;
}

std::optional<double> Weigher::Peek(int microbatch) const {
  if (on_device_) return std::nullopt;
  return scale_ * HostWeight(microbatch);
}

double Weigher::Read(int microbatch) {
  was_read_ = is_wanted_ = true;
  if (!on_device_) return scale_ * HostWeight(microbatch);
  TORCH_CHECK(device_counts_.defined(),
              "loss_weight depends on labels that the last stage counts on its "
              "device; add the loss with add_loss(), or read loss_weight from "
              "the first step on, which makes the hosts wait for that count");
  return Seed(microbatch, device_total_).item<double>();
}

at::Tensor Weigher::Seed(int microbatch, const at::Tensor& loss) const {
  if (!on_device_) return at::full_like(loss, scale_ * HostWeight(microbatch));
  return at::full_like(loss, scale_)
      .mul_((device_counts_[microbatch] / device_total_).nan_to_num_(0));
}

void Weigher::Recount(const MeanTerm& term, const Call& call) {
  // Replicas have been told of the labels as they were counted.
  if (!term.over_labels || num_replicas_ > 1 || assumes_equal_rows_ ||
      (term.ignore_index < 0 && !term.class_weights.defined())) {
    return;
  }
  const std::vector<double> guess = counts();
  ignore_index_ = term.ignore_index;
  class_weights_ = term.class_weights;
  for (const Basis basis : {Basis::kLabels, Basis::kShiftedLabels})
    CountLabels(call, basis, /*may_stay=*/false);
  AddUp();
  mean_totals_ = totals_;
  guessed_wrong_ |= guess != counts();
}

Doubt Weigher::DoubtOfNumbers(const LossShape& shape, int microbatch,
                              const Tensors& outputs) const {
  const auto is_count = [&](double number, double precision = 1e-4) {
    return std::ranges::any_of(counts_, [&](const std::vector<double>& each) {
      return IsNear(number, each[microbatch], precision);
    });
  };
  if (shape.kind == LossShape::Kind::kSum)
    return shape.halved && is_count(2) ? Doubt::kGrave : Doubt::kNone;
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

void Weigher::Learn(const LossShape& shape, int microbatch, const Call& call) {
  using enum Basis;
  std::vector<double> guess(size_);
  for (int index = 0; index < size_; ++index) guess[index] = HostWeight(index);
  if (shape.kind == LossShape::Kind::kSum) {
    basis_ = kSum;
  } else if (!shape.means.empty()) {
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
    is_exact_ = found != order.end();
    if (!is_exact_ && term.first_divisor > 0) found = find(*term.first_divisor);
    basis_ = found != order.end() ? *found : order[0];
  }
  is_guess_ = false;
  for (int index = 0; index < size_; ++index)
    guessed_wrong_ |= !IsNear(guess[index], HostWeight(index), 1e-12);
}

absl::Status Weigher::TryAlone(const at::Tensor& loss, const Tensors& outputs) {
  const auto once = loss.item<double>();
  if (!std::isfinite(once)) return absl::OkStatus();
  if (once == 0) {
    // Its gradient need not be 0, and gets the guessed weight.
    was_read_ |= count(Basis::kLabels, CurrentStageContext()->microbatch) > 0;
    return absl::OkStatus();
  }
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result,
                            Asking(trial_.Run(options_.loss, loss, outputs)));
  const at::Tensor values = result.losses.cpu();
  const absl::Span<const double> known(values.const_data_ptr<double>(), 3);
  const bool sums = result.Fits(known, 1, 1);
  if (!sums && !result.Fits(known, 1, 0)) {
    return AskForReduction(absl::StrFormat(
        "with every row twice it goes from %g to %g", once, known[2]));
  }
  tried_kind_ = sums ? LossShape::Kind::kSum : LossShape::Kind::kMean;
  steps_on_trial_ = 1;
  return absl::OkStatus();
}

absl::Status Weigher::TryWithPrevious(int microbatch, const at::Tensor& loss,
                                      const Tensors& outputs) {
  PIPELOOM_ASSIGN_OR_RETURN(const TrialResult result,
                            Asking(trial_.Run(options_.loss, loss, outputs)));
  const auto weight = [&](int index) {
    return on_device_
               ? device_counts_[index]
               : at::full({}, count(basis_, index), result.losses.options());
  };
  const at::Tensor weights =
      at::stack({weight(result.first), weight(microbatch)});
  return audit_.Require(
      at::cat({result.losses,
               is_mean() ? weights / weights.sum() : at::ones_like(weights)}),
      [=](absl::Span<const double> known) {
        // An empty microbatch shows nothing, and nor does an overflow.
        if (!std::isfinite(std::reduce(known.begin(), known.end())) ||
            result.Fits(known, known[3], known[4])) {
          return absl::OkStatus();
        }
        return AskForReduction(absl::StrFormat(
            "it gives %g and %g for microbatches %d and %d, and %g for both",
            known[0], known[1], result.first, microbatch, known[2]));
      });
}

absl::Status Weigher::Observe(int microbatch, const at::Tensor& loss,
                              const Tensors& outputs, uint64_t first_node,
                              bool ran_backward, const Call& call) {
  if (!call.training && options_.reduction == Reduction::kPerToken &&
      !call.options.token_count) {
    return absl::InvalidArgumentError(
        "token_count is needed for the reduction per token");
  }
  if (const auto rows = RowsOf(outputs); rows && assumes_equal_rows_) {
    if (const int64_t earlier = output_rows_.value_or(*rows);
        earlier != *rows) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "microbatches have %d and %d rows, and a mean loss cannot weigh them "
          "without targets or inputs on this rank",
          earlier, *rows));
    }
    output_rows_ = rows;
  }
  if (options_.reduction != Reduction::kAuto || !call.training ||
      (size_ == 1 && num_replicas_ == 1) || !loss.grad_fn()) {
    return absl::OkStatus();
  }
  LossShape shape =
      ReadLoss(loss, first_node, call.microbatch(microbatch).targets);
  const c10::NoGradGuard no_grad;
  if (shape.kind == LossShape::Kind::kUnsure) {
    return AskForReduction(
        "it is neither a mean nor plainly a sum over its microbatch");
  }
  if (is_guess_ && !shape.means.empty()) {
    const MeanTerm& term = shape.means[0];
    Recount(term, call);
    // An empty microbatch shows nothing.
    if (DivisorOf(term) == 0 ||
        (term.factor.defined() && count(Basis::kLabels, microbatch) == 0)) {
      return absl::OkStatus();
    }
  }
  const Doubt doubt =
      is_guess_
          ? std::max(shape.doubt, DoubtOfNumbers(shape, microbatch, outputs))
          : shape.doubt;
  const bool can_try =
      !shape.in_stage && !ran_backward && LossTrial::IsPossible(loss, outputs);
  // One that runs its own backward has taken the weight of a mean for it.
  if (doubt == Doubt::kGrave && !can_try && !ran_backward) {
    return AskForReduction(
        "its graph leaves that open, and a loss that the stage computes, or "
        "one of DTensors, cannot be tried on more rows");
  }
  const bool was_tried = tried_kind_.has_value();
  if (doubt != Doubt::kNone && can_try && !was_tried) {
    PIPELOOM_RETURN_IF_ERROR(TryAlone(loss, outputs));
    if (!tried_kind_) return absl::OkStatus();
  }
  shape.kind = tried_kind_.value_or(shape.kind);
  const bool sums = shape.kind == LossShape::Kind::kSum;
  if (is_guess_) Learn(shape, microbatch, call);
  if (sums != (basis_ == Basis::kSum)) {
    return AskForReduction(
        "it is a sum in some microbatches and not in others");
  }
  // A divisor that cannot be seen may come to matter, as when padding starts.
  const bool is_blind = !sums && shape.means.empty();
  if (was_tried && can_try &&
      (is_blind ? std::has_single_bit(steps_on_trial_) : steps_on_trial_ == 1))
    PIPELOOM_RETURN_IF_ERROR(TryWithPrevious(microbatch, loss, outputs));
  if (is_blind)
    shape.means = {
        {.count = count(Basis::kRows, microbatch), .is_assumed = true}};
  observed_[microbatch] = std::move(shape.means);
  return absl::OkStatus();
}

absl::Status Weigher::Verify() {
  trial_.Clear();
  if (tried_kind_) ++steps_on_trial_;
  ratio_.reset();
  std::vector<Divisor> divisors;
  Tensors factors;
  for (int index = 0; index < size_; ++index) {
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
  if (divisors.empty() || !is_mean()) return absl::OkStatus();
  // Replicas that divide by the very count need not compare their ratios.
  const bool exact = is_exact_ && num_replicas_ > 1;
  const bool compares = !is_exact_ && num_replicas_ > 1;
  if (on_device_) factors.push_back(device_counts_);
  at::Tensor values =
      factors.empty() ? at::empty({0}, at::kDouble) : at::cat(factors);
  if (compares) values = values.cpu();
  return audit_.Require(values, [=, this, on_device = on_device_,
                                 counts =
                                     counts()](absl::Span<const double> known) {
    const auto ratio = CommonRatio(
        divisors, known, on_device ? known.last(counts.size()) : counts, exact);
    if (compares && ratio.ok()) ratio_ = *ratio;
    return ratio.status();
  });
}

at::Tensor Weigher::Weighted(const Tensors& values, bool by_count) const {
  const at::Tensor& model = *std::ranges::find_if(values, &at::Tensor::defined);
  const c10::ScalarType type =
      at::promote_types(model.scalar_type(), at::kFloat);
  Tensors all(values.begin(), values.begin() + active_);
  for (at::Tensor& each : all) {
    if (!each.defined()) each = at::zeros_like(model);
  }
  const at::Tensor stacked = at::stack(all).to(type);
  const std::vector<double>& counts = counts_[Index(basis_)];
  if (!by_count) return stacked.sum();
  // The mean of a microbatch with no labels is NaN.
  if (on_device_ && !IsSubclass(stacked)) {
    const at::Tensor weights = device_counts_.slice(0, 0, active_);
    return stacked.where(weights > 0, 0).mul_(weights).sum();
  }
  if (!on_device_ && counts[0] > 0 &&
      AllEqual({counts.begin(), counts.begin() + active_})) {
    return stacked.sum().mul_(counts[0]);
  }
  // A tensor of weights would have to be copied to the device, and waited for.
  at::Tensor sum = at::zeros_like(stacked[0]);
  for (int index = 0; index < active_; ++index) {
    if (on_device_) {
      sum = sum + stacked[index] * device_counts_[index].to(type);
    } else if (counts[index] > 0) {
      sum = sum.add(stacked[index], counts[index]);
    }
  }
  return sum;
}

at::Tensor Weigher::Mean(const Tensors& values) const {
  at::Tensor sum = Weighted(values, /*by_count=*/true);
  if (on_device_) {
    Tensors present;
    for (int index = 0; index < active_; ++index) {
      if (values[index].defined()) present.push_back(device_counts_[index]);
    }
    const at::Tensor total = at::stack(present).sum();
    return sum / total.where(total > 0, 1).to(sum.scalar_type());
  }
  double total = 0;
  for (int index = 0; index < active_; ++index) {
    if (values[index].defined()) total += counts_[Index(basis_)][index];
  }
  return total > 0 ? sum / total : sum;
}

at::Tensor Weigher::Total(const Tensors& losses) const {
  if (is_mean()) return Mean(losses);
  return Weighted(losses, /*by_count=*/false) *
         (basis_ == Basis::kSum ? 1 : fixed_);
}

at::Tensor Weigher::Mass(c10::Device device) const {
  if (on_device_) return device_counts_.sum();
  return at::full({}, is_mean() ? totals_[Index(basis_)] : 1,
                  at::dtype(at::kDouble).device(device));
}

}  // namespace pipeloom::internal
