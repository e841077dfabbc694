#include "executor/src/rows/weight_edits.h"

#include <ATen/ATen.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

constexpr int64_t kEditSample = 1024;

absl::Status RefuseEdit(const char* what, const at::Tensor& weight) {
  return absl::FailedPreconditionError(absl::StrCat(
      "the forward ", what, " ", ToString(SpecOf(weight)),
      ", as for a moving average or a decay, and would do so for each "
      "microbatch and not once; do that between steps, or turn `check_rows` "
      "off"));
}

}  // namespace

absl::Status WeightEdits::Check(const Tensors& weights,
                                const EffectWatch& effects, Audit& audit) {
  const bool is_first = std::exchange(is_first_, false);
  for (size_t index = 0; index < weights.size(); ++index) {
    const at::Tensor& weight = weights[index];
    // An average starts from the value that it tends to, so values hide it.
    if (!is_first && !weight.requires_grad() && effects.HoldsSum(weight))
      return RefuseEdit("adds to the frozen weight", weight);
    if (!effects.HasSet(weight) ||
        !(weight.requires_grad() || weight.is_floating_point()))
      continue;
    may_move_later_ |= !is_first && effects.HoldsSum(weight);
    const at::Tensor sample = SampleOf(weight, kEditSample);
    const auto [first, is_new] = samples_.try_emplace(index, sample);
    if (is_new || first->second.numel() != sample.numel()) continue;
    // What is normalised with an epsilon moves by about that a second time.
    const double tolerance = IsShort(weight.scalar_type()) ? 1e-2 : 2e-4;
    const absl::Status moves = RefuseEdit("moves the weight", weight);
    PIPELOOM_RETURN_IF_ERROR(
        audit.Require(at::cat({first->second, sample}), [=](auto values) {
          return HalvesDiffer(values, tolerance) ? moves : absl::OkStatus();
        }));
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
