// Learns how a loss makes its mask from the batch, as in `y != 0` or
// `attention_mask[:, 1:] > 0`. The other microbatches' masks can then be
// counted before their forwards.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_MASK_RECIPE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_MASK_RECIPE_H_

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// It works row by row, so the counts of two batches add up to that of both.
struct MaskRecipe {
  // The mask's sum as one float64, or undefined if the batch does not fit.
  at::Tensor Count(const Batch& batch) const;

  // Gives the mask, though perhaps in another shape. It may throw.
  std::function<at::Tensor(const Batch&)> make;
  // How often the loss repeats each of its elements.
  double copies = 1;
  // The loss's has another shape, which need not start with the rows.
  bool is_flat = false;
};

// It sees this thread's operators until Stop().
class MaskWatch {
 public:
  MaskWatch(const Call& call, int microbatch, double rows);
  void Stop() { tap_.reset(); }

  // Of the masks whose sum has divided something, or that have picked elements,
  // the latest whose count is `divisor`, or else a whole part of it. It waits
  // for the device.
  std::optional<MaskRecipe> Find(double divisor, double precision) const;

 private:
  friend class OperatorTap<MaskWatch>;
  static bool LooksInto(const OperatorCall& op) { return !op.IsAten(); }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

  void FollowSum(const OperatorCall& op, const at::Tensor& result);
  void NoteUse(const OperatorCall& op, const at::Tensor& result);
  std::optional<MaskRecipe> Follow(const OperatorCall& op,
                                   const at::Tensor& result) const;
  std::optional<MaskRecipe> Repeat(const OperatorCall& op,
                                   const at::Tensor& result) const;

  const Batch& batch_;
  const bool training_;
  ByTensor<MaskRecipe> masks_;
  // The numbers that are made of a mask's sum.
  ByTensor<MaskRecipe> sums_;
  std::vector<MaskRecipe> used_;
  std::optional<OperatorTap<MaskWatch>> tap_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_MASK_RECIPE_H_
