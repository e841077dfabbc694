#include "executor/src/run/call.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

bool IsPositive(double value) { return std::isfinite(value) && value > 0; }

std::optional<int64_t> CountRows(const Batch& batch) {
  const auto has_rows = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.dim() > 0;
  };
  for (const Tensors* list : {&batch.targets, &batch.inputs}) {
    if (const auto found = std::ranges::find_if(*list, has_rows);
        found != list->end())
      return found->size(0);
  }
  return std::nullopt;
}

absl::Status WeighByRows(Call& call) {
  std::vector<double> rows;
  for (const Batch& batch : call.microbatches) {
    if (const std::optional<int64_t> count = CountRows(batch))
      rows.push_back(static_cast<double>(*count));
  }
  if (rows.size() != call.loss_weights.size()) {
    call.assumes_equal_rows = true;
    return absl::OkStatus();
  }
  if (const auto empty = std::ranges::find(rows, 0.0); empty != rows.end()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("microbatch %d has no rows, so it has no mean loss; "
                        "reduce the losses by their sum, or per token",
                        empty - rows.begin()));
  }
  const double total = std::accumulate(rows.begin(), rows.end(), 0.0);
  std::ranges::transform(rows, call.loss_weights.begin(),
                         [&](double count) { return count / total; });
  return absl::OkStatus();
}

absl::Status WeighLosses(Call& call, Reduction reduction, int count) {
  const std::optional<double>& tokens = call.options.token_count;
  if (tokens.has_value() != (reduction == Reduction::kPerToken)) {
    return absl::InvalidArgumentError(
        "token_count is needed for the reduction per token, and for no other");
  }
  if (tokens.has_value() && !IsPositive(*tokens)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("token_count is %g; it must be positive", *tokens));
  }
  call.loss_weights.assign(
      count, reduction == Reduction::kSum ? 1.0 : 1.0 / tokens.value_or(count));
  call.result.microbatch_losses.resize(count);
  return reduction == Reduction::kMean ? WeighByRows(call) : absl::OkStatus();
}

absl::Status CheckTrainingOptions(const StepOptions& step,
                                  const ExecutorOptions& options) {
  if (c10::InferenceMode::is_enabled()) {
    return absl::FailedPreconditionError(
        "a training step cannot run in inference mode; evaluate instead");
  }
  if (!IsPositive(step.loss_scale)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "loss_scale is %g; it must be positive", step.loss_scale));
  }
  if (!step.max_grad_norm.has_value()) return absl::OkStatus();
  if (std::isnan(*step.max_grad_norm) || *step.max_grad_norm <= 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "max_grad_norm is %g; it must be positive", *step.max_grad_norm));
  }
  if (!step.reduce_gradients && options.data_parallel != nullptr) {
    return absl::InvalidArgumentError(
        "max_grad_norm needs reduced gradients; set it only on the last step "
        "of an accumulation");
  }
  return absl::OkStatus();
}

}  // namespace

const Batch& Call::microbatch(int index) const {
  static const Batch* const kEmpty = new Batch;
  return microbatches.empty() ? *kEmpty : microbatches[index];
}

absl::Status PrepareCall(Call& call, const ExecutorOptions& options,
                         int num_microbatches) {
  if (!call.microbatches.empty() &&
      call.microbatches.size() != num_microbatches) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d microbatches were given, and the schedule has %d",
                        call.microbatches.size(), num_microbatches));
  }
  if (call.training)
    PIPELOOM_RETURN_IF_ERROR(CheckTrainingOptions(call.options, options));
  if (!call.has_last_stage) return absl::OkStatus();
  if (call.options.return_outputs) call.result.outputs.resize(num_microbatches);
  const bool has_loss =
      call.training || (options.loss && !call.microbatch(0).targets.empty());
  return has_loss ? WeighLosses(call, options.reduction, num_microbatches)
                  : absl::OkStatus();
}

void TotalLoss(Call& call) {
  const std::vector<double>& weights = call.loss_weights;
  if (weights.empty() || call.result.loss.defined()) return;
  at::Tensor losses = at::stack(call.result.microbatch_losses);
  losses = losses.to(at::promote_types(losses.scalar_type(), at::kFloat));
  if (std::ranges::adjacent_find(weights, std::not_equal_to()) ==
      weights.end()) {
    call.result.loss = losses.sum().mul_(weights[0]);
    return;
  }
  // A tensor of weights would have to be copied to the device, and waited for.
  call.result.loss = losses.new_zeros({});
  for (int index = 0; index < weights.size(); ++index)
    call.result.loss.add_(losses[index], weights[index]);
}

}  // namespace pipeloom::internal
