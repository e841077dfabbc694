#include "executor/src/run/call.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "executor/src/run/random_numbers.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

bool IsPositive(double value) { return std::isfinite(value) && value > 0; }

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
  if (!std::isfinite(step.weight) || step.weight < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "weight is %g; it must be finite and not negative", step.weight));
  }
  if (!step.max_grad_norm.has_value()) return absl::OkStatus();
  if (std::isnan(*step.max_grad_norm) || *step.max_grad_norm <= 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "max_grad_norm is %g; it must be positive", *step.max_grad_norm));
  }
  if ((!step.reduce_gradients && options.data_parallel != nullptr) ||
      !step.stages_reduce) {
    return absl::InvalidArgumentError(
        "max_grad_norm needs reduced gradients; set it only on the last step "
        "of an accumulation");
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<int64_t> RowsOf(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.dim() > 0) return tensor.size(0);
  }
  return std::nullopt;
}

std::optional<int64_t> RowsOf(const Batch& batch) {
  std::optional<int64_t> rows = RowsOf(batch.targets);
  if (!rows) rows = RowsOf(batch.inputs);
  if (rows) return rows;
  for (const auto& entry : batch.side)
    rows = std::max(rows, RowsOf({entry.second}));
  return rows;
}

const Batch& Call::microbatch(int index) const {
  static const Batch* const kEmpty = new Batch;
  return microbatches.empty() ? *kEmpty : microbatches[index];
}

uint64_t Call::Signature() const {
  uint64_t signature = 0;
  for (const Batch& batch : microbatches) {
    ForEachTensor(batch, [&](const at::Tensor& tensor) {
      if (!tensor.defined() || tensor.is_nested()) return;
      signature =
          MixSeed({signature, static_cast<uint64_t>(tensor.scalar_type())});
      for (const int64_t size : tensor.sizes())
        signature = MixSeed({signature, static_cast<uint64_t>(size)});
    });
  }
  return signature;
}

absl::Status PrepareCall(Call& call, const Batch* batch,
                         const ExecutorOptions& options, int num_microbatches) {
  if (batch != nullptr) {
    int64_t count = num_microbatches;
    if (!call.training)
      count = std::clamp<int64_t>(RowsOf(*batch).value_or(count), 1, count);
    PIPELOOM_ASSIGN_OR_RETURN(call.microbatches,
                              SplitBatch(*batch, static_cast<int>(count)));
    call.options.batch_rows = RowsOf(batch->inputs);
  }
  call.is_split = batch != nullptr || call.options.batch_rows.has_value();
  const int given = static_cast<int>(call.microbatches.size());
  if (given > num_microbatches ||
      (call.training && given != 0 && given != num_microbatches)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d microbatches were given, and the schedule has %d",
                        given, num_microbatches));
  }
  call.active = given == 0 ? num_microbatches : given;
  while (given > 0 && call.microbatches.size() < num_microbatches) {
    Batch filler = call.microbatches[given - 1];
    // A stage may edit its inputs.
    for (at::Tensor& input : filler.inputs)
      if (input.defined()) input = input.clone();
    call.microbatches.push_back(std::move(filler));
  }
  return call.training ? CheckTrainingOptions(call.options, options)
                       : absl::OkStatus();
}

}  // namespace pipeloom::internal
