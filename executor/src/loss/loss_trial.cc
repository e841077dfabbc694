#include "executor/src/loss/loss_trial.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "executor/src/autograd/running.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

// Other tensors, such as a table or a weight, are no part of the batch.
void RepeatIfItHas(std::optional<int64_t> rows, at::Tensor& tensor) {
  if (tensor.defined() && tensor.dim() > 0 && tensor.size(0) == rows)
    tensor = at::cat({tensor, tensor});
}

absl::StatusOr<double> LossOfTwice(const LossFunction& function,
                                   Tensors outputs) {
  StageContext context = *CurrentStageContext();
  Batch batch = *context.batch;
  const std::optional<int64_t> output_rows = RowsOf(outputs);
  const std::optional<int64_t> rows = RowsOf(batch.targets);
  for (at::Tensor& output : outputs) RepeatIfItHas(output_rows, output);
  for (at::Tensor& target : batch.targets) RepeatIfItHas(rows, target);
  for (auto& [name, side] : batch.side)
    RepeatIfItHas(rows ? rows : output_rows, side);
  context.batch = &batch;
  context.recomputing = true;
  context.extras = nullptr;
  const ContextScope scope(context);
  return function(outputs, batch.targets, context).item<double>();
}

}  // namespace

absl::StatusOr<bool> DoublesWithItsRows(const LossFunction& function,
                                        const at::Tensor& loss,
                                        const Tensors& outputs) {
  const auto is_reduced = [](const at::Tensor& output) {
    return output.defined() && output.dim() == 0 && output.requires_grad();
  };
  if (std::ranges::any_of(outputs, is_reduced))
    return absl::UnknownError("the last stage has already reduced it");
  const absl::StatusOr<double> twice =
      Catching([&] { return LossOfTwice(function, outputs); });
  if (!twice.ok()) {
    return absl::UnknownError(absl::StrCat("with every row twice it fails (",
                                           twice.status().message(), ")"));
  }
  const auto is_coarse = [](const at::Tensor& tensor) {
    return tensor.defined() &&
           (!tensor.is_cpu() || IsShort(tensor.scalar_type()));
  };
  const double precision =
      is_coarse(loss) || std::ranges::any_of(outputs, is_coarse) ? 2e-2 : 1e-4;
  const auto once = loss.item<double>();
  for (const int factor : {1, 2}) {
    if (std::abs(*twice / (factor * once) - 1) <= precision) return factor == 2;
  }
  return absl::UnknownError(absl::StrFormat(
      "with every row twice it goes from %g to %g", once, *twice));
}

}  // namespace pipeloom::internal
