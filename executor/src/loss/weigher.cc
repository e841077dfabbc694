#include "executor/src/loss/weigher.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/pinned.h"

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

// The bases that are counted in the elements of a tensor.
constexpr std::array kOfValues = {Basis::kLabels, Basis::kShiftedLabels,
                                  Basis::kMask};

bool AllEqual(const std::vector<double>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) ==
         values.end();
}

bool CanBeMask(const at::Tensor& tensor) {
  return HasPlainMemory(tensor) && !IsSubclass(tensor) && !tensor.is_complex();
}

// The first of the later targets that is all zeros and ones, or else the last.
// It waits for the device.
size_t LikeliestMask(const Tensors& targets) {
  for (size_t index = 1; index + 1 < targets.size(); ++index) {
    const at::Tensor& each = targets[index];
    if (CanBeMask(each) &&
        each.eq(0).logical_or_(each.eq(1)).all().item<bool>())
      return index;
  }
  return std::max<size_t>(targets.size(), 2) - 1;
}

}  // namespace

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

bool IsNear(double a, double b, double precision) {
  return std::abs(a - b) <= precision * std::max(a, b);
}

Weigher::Weigher(const ExecutorOptions& options, int num_microbatches,
                 int num_replicas)
    : options_(options),
      size_(num_microbatches),
      num_replicas_(num_replicas),
      basis_(FirstBasis(options.reduction)),
      is_guess_(options.reduction == Reduction::kAuto) {
  // Any basis gives a lone microbatch the weight 1.
  if (is_guess_ && size_ == 1 && num_replicas == 1) {
    basis_ = Basis::kSum;
    is_guess_ = false;
  }
}

at::Tensor Weigher::MaskOf(const Batch& batch) const {
  const auto named = batch.side.find("loss_mask");
  const at::Tensor mask = named != batch.side.end() ? named->second
                          : mask_target_ < batch.targets.size()
                              ? batch.targets[mask_target_]
                              : at::Tensor();
  return CanBeMask(mask) ? mask : at::Tensor();
}

at::Tensor Weigher::LabelCount(const Batch& batch, Basis basis) const {
  if (basis == Basis::kMask) {
    if (mask_) return mask_->Count(batch);
    const at::Tensor mask = MaskOf(batch);
    return mask.defined() ? mask.detach().sum(at::kDouble).nan_to_num_(0, 0, 0)
                          : mask;
  }
  const bool shifted = basis == Basis::kShiftedLabels;
  const at::Tensor given =
      options_.count && !shifted ? options_.count(batch) : at::Tensor();
  if (given.defined()) return given.reshape({});
  at::Tensor labels = LabelsOf(batch);
  if (!labels.defined()) return {};
  if (shifted && labels.dim() > 1) labels = labels.slice(-1, 1);
  const at::Tensor counted = labels.ge(0);
  if (ignore_index_ >= 0) counted.logical_and_(labels.ne(ignore_index_));
  return CountOfLabels(labels, counted, class_weights_);
}

// Where there are no labels or no mask, the elements stand in.
void Weigher::CountLabels(const Call& call, Basis basis, bool may_stay) {
  std::vector<double>& counts = counts_[Index(basis)];
  counts = counts_[Index(Basis::kElements)];
  Tensors parts;
  for (int index = 0; index < call.active; ++index) {
    parts.push_back(LabelCount(call.microbatch(index), basis));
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
  if (is_guess_) {
    basis_ = Basis::kLabels;
    mask_target_ = LikeliestMask(call.microbatch(0).targets);
  }
  if (options_.reduction == Reduction::kTokenMean)
    basis_ = call.options.is_sum ? Basis::kSum : Basis::kLabels;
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
      call.training
          ? may_use_device_ && (is_exact_ || !checks || num_replicas_ == 1)
          : !is_guess_;
  // A replica may still be guessing.
  const bool counts_all = is_guess_ || (checks && call.training &&
                                        !may_use_device_ && num_replicas_ > 1);
  for (const Basis basis : kOfValues) {
    if (basis == basis_ || counts_all) CountLabels(call, basis, may_stay);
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
  is_withheld_ = was_read_ = guessed_wrong_ = awaits_replicas_ = false;
  guess_.clear();
  output_rows_.reset();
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

bool Weigher::is_uneven() const {
  const std::vector<double>& counts = counts_[Index(basis_)];
  return !on_device_ && !AllEqual({counts.begin(), counts.begin() + active_});
}

double Weigher::HostWeight(int microbatch, Basis basis) const {
  if (microbatch >= active_) return 0;
  if (basis == Basis::kSum) return num_replicas_;
  if (basis == Basis::kFixed) return fixed_;
  const double total = mean_totals_[Index(basis)];
  return total > 0 ? count(basis, microbatch) / total : 0;
}

std::optional<double> Weigher::Peek(int microbatch) const {
  if (on_device_) return std::nullopt;
  return scale_ * HostWeight(microbatch, basis_);
}

double Weigher::Read(int microbatch) {
  TORCH_CHECK(!is_withheld_,
              "the loss's terms divide by different things, so loss_weight may "
              "have no right value; add the loss with add_loss(), or read "
              "loss_weight from the first step on, which has that checked");
  was_read_ = true;
  ++reads_;
  if (!on_device_) return scale_ * HostWeight(microbatch, basis_);
  TORCH_CHECK(device_counts_.defined(),
              "loss_weight depends on labels that the last stage counts on its "
              "device; add the loss with add_loss(), or read loss_weight from "
              "the first step on, which makes the hosts wait for that count");
  return Seed(microbatch, device_total_).item<double>();
}

at::Tensor Weigher::Seed(int microbatch, const at::Tensor& loss) const {
  if (!on_device_)
    return at::full_like(loss, scale_ * HostWeight(microbatch, basis_));
  return at::full_like(loss, scale_)
      .mul_((device_counts_[microbatch] / device_total_).nan_to_num_(0));
}

at::Tensor Weigher::Seed(int microbatch, const at::Tensor& loss,
                         Basis basis) const {
  return at::full_like(loss, scale_ * HostWeight(microbatch, basis));
}

absl::Status Weigher::Admit(const Tensors& outputs, const Call& call) {
  if (options_.reduction == Reduction::kPerToken && !call.options.token_count) {
    return absl::InvalidArgumentError(
        "token_count is needed for the reduction per token");
  }
  const std::optional<int64_t> rows = RowsOf(outputs);
  if (!rows || !assumes_equal_rows_) return absl::OkStatus();
  const int64_t earlier = std::exchange(output_rows_, rows).value_or(*rows);
  if (earlier == *rows) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "microbatches have %d and %d rows, and a mean loss cannot weigh them "
      "without targets or inputs on this rank",
      earlier, *rows));
}

template <typename Change>
void Weigher::Revise(Change change) {
  for (auto index = static_cast<int>(guess_.size()); index < size_; ++index)
    guess_.push_back(HostWeight(index, basis_));
  change();
  if (awaits_replicas_) return;
  for (int index = 0; index < size_; ++index)
    guessed_wrong_ |= !IsNear(guess_[index], HostWeight(index, basis_), 1e-12);
  guess_.clear();
}

void Weigher::ReviseMeanTotals(const Totals& means) {
  awaits_replicas_ = false;
  Revise([&] { mean_totals_ = means; });
}

void Weigher::Recount(int64_t ignore_index, at::Tensor class_weights,
                      const Call& call) {
  if (!MayRecount(call) || (ignore_index < 0 && !class_weights.defined()))
    return;
  ignore_index_ = ignore_index;
  class_weights_ = std::move(class_weights);
  Revise([&] { CountAllLabels(call); });
}

void Weigher::LearnMask(std::optional<MaskRecipe> recipe, const Call& call) {
  if (!MayRecount(call) || !(recipe || mask_)) return;
  mask_ = std::move(recipe);
  Revise([&] { CountAllLabels(call); });
}

void Weigher::CountAllLabels(const Call& call) {
  for (const Basis basis : kOfValues)
    CountLabels(call, basis, /*may_stay=*/false);
  AddUp();
  mean_totals_ = totals_;
}

void Weigher::Unsettle(const Call& call) {
  basis_of_training_ = basis_;
  mask_of_training_ = std::exchange(mask_, std::nullopt);
  is_guess_ = true;
  on_device_ = false;
  CountAllLabels(call);
}

void Weigher::EndCall() {
  if (!basis_of_training_) return;
  basis_ = std::exchange(basis_of_training_, std::nullopt).value();
  mask_ = std::exchange(mask_of_training_, std::nullopt);
  is_guess_ = false;
}

void Weigher::Settle(Basis basis, bool is_exact) {
  Revise([&] { basis_ = basis; });
  is_guess_ = false;
  is_exact_ = is_exact;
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
  if (!on_device_ && counts[0] > 0 && !is_uneven()) {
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

at::Tensor Weigher::Counts(c10::Device device) const {
  if (on_device_) return device_counts_.slice(0, 0, active_).to(device);
  return FromHost({counts_[Index(basis_)].data(), static_cast<size_t>(active_)},
                  device);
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
