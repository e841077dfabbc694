#include "executor/src/loss/loss_trial.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "executor/src/autograd/running.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/call.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

// A tensor with other rows, such as a table or a weight, is no part of the
// batch.
void Prepend(const at::Tensor& first, std::optional<int64_t> rows,
             at::Tensor& second) {
  if (second.defined() && second.dim() > 0 && second.size(0) == rows)
    second = at::cat({first, second});
}

double PrecisionOf(const at::Tensor& loss, const Tensors& outputs) {
  const auto is_coarse = [](const at::Tensor& tensor) {
    return tensor.defined() &&
           (!tensor.is_cpu() || IsShort(tensor.scalar_type()));
  };
  if (IsShort(loss.scalar_type())) return 2e-2;
  if (loss.scalar_type() == at::kDouble) return 1e-6;
  return std::ranges::any_of(outputs, is_coarse) ? 1e-3 : 1e-4;
}

}  // namespace

bool TrialResult::Fits(absl::Span<const double> known, double first_weight,
                       double second_weight) const {
  return std::abs(first_weight * known[0] + second_weight * known[1] -
                  known[2]) <=
         precision * std::max(std::abs(known[0]), std::abs(known[1]));
}

std::array<double, 3> TrialResult::Fetch() const {
  std::array<double, 3> values;
  std::copy_n(losses.cpu().const_data_ptr<double>(), 3, values.begin());
  return values;
}

bool LossTrial::IsPossible(const at::Tensor& loss, const Tensors& outputs) {
  return !IsSubclass(loss) &&
         std::ranges::none_of(outputs, [](const at::Tensor& output) {
           return IsSubclass(output) ||
                  (output.defined() && output.dim() == 0 &&
                   output.requires_grad());
         });
}

at::Tensor LossTrial::LossOfBoth(const LossFunction& function,
                                 const Piece& first, Piece second) {
  Batch& batch = second.batch;
  const std::optional<int64_t> output_rows = RowsOf(second.outputs);
  const std::optional<int64_t> rows = RowsOf(batch.targets);
  for (size_t index = 0; index < second.outputs.size(); ++index)
    Prepend(first.outputs.at(index), output_rows, second.outputs[index]);
  for (size_t index = 0; index < batch.targets.size(); ++index)
    Prepend(first.batch.targets.at(index), rows, batch.targets[index]);
  for (auto& [name, side] : batch.side) {
    // One that goes whole to each microbatch is the same tensor.
    const at::Tensor& earlier = first.batch.side.at(name);
    const bool is_whole =
        first.microbatch != second.microbatch && earlier.is_same(side);
    if (!is_whole) Prepend(earlier, rows ? rows : output_rows, side);
  }
  StageContext context = *CurrentStageContext();
  context.batch = &batch;
  context.recomputing = true;
  context.extras = nullptr;
  const ContextScope scope(context);
  return function(second.outputs, batch.targets, context).reshape({});
}

absl::StatusOr<TrialResult> LossTrial::Run(const LossFunction& function,
                                           const at::Tensor& loss,
                                           const Tensors& outputs) {
  const StageContext& context = *CurrentStageContext();
  Piece piece = {context.microbatch, outputs, *context.batch,
                 loss.detach().reshape({})};
  for (at::Tensor& output : piece.outputs) {
    if (!output.defined()) continue;
    // Without a graph it may be a buffer that the next forward fills again.
    output = output.requires_grad() ? output.detach().set_requires_grad(true)
                                    : output.clone();
  }
  const Piece first = std::exchange(previous_, piece).value_or(piece);
  return Catching([&]() -> absl::StatusOr<TrialResult> {
    // It may take gradients of its own.
    const c10::AutoGradMode grad_mode(context.training);
    const at::Tensor both = LossOfBoth(function, first, piece).detach();
    return TrialResult{
        .first = first.microbatch,
        .losses = at::stack({first.loss, piece.loss, both}).to(at::kDouble),
        .precision = PrecisionOf(loss, outputs)};
  });
}

}  // namespace pipeloom::internal
