// Reads from a loss's operators how it reduces its microbatch, where there is
// no graph to read.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_OP_SHAPE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_OP_SHAPE_H_

#include <optional>

#include "executor/src/loss/loss_graph.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

// As in `where(count > 0, mean, 0)`. GuardCheck sees to what that drops.
bool IsZeroUnless(const OperatorCall& op);

// For a sum, or one mean that divides by no tensor yet.
LossShape DividedBy(LossShape shape, const at::Tensor& count);

// Of an operator that joins rows into one number. It is empty unless that is
// their sum or their mean.
std::optional<LossShape> ShapeOfReduction(const OperatorCall& op);

// What is known of the first two tensors of an operator on single numbers.
struct NumberOperands {
  std::optional<LossShape> first;
  std::optional<LossShape> second;
  bool is_second_floored = false;
  bool is_second_without_graph = false;
};
std::optional<LossShape> ShapeOfArithmetic(const OperatorCall& op,
                                           NumberOperands operands,
                                           const Factors& factors);

// The ways in which a number that is made of means may be no mean any more.
struct Twists {
  void Merge(const Twists& other) {
    is_curved |= other.is_curved;
    has_sum |= other.has_sum;
  }
  bool any() const { return is_curved || has_sum; }

  bool is_curved = false;
  bool has_sum = false;
};
// Those that an operator on single numbers brings.
Twists TwistsOf(const OperatorCall& op, const NumberOperands& operands);

// Gives each cross entropy in it the count of its labels.
LossShape WithCounts(LossShape shape);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_OP_SHAPE_H_
