// What has become of a count of the data, such as a detector's positives.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_DIVISION_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_DIVISION_H_

#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

// Counts add up over microbatches, but those that were raised to a floor, as
// by max(1, count), do not. They may well be equal all the same.
struct Division {
  void Merge(const Division& other);
  bool has_any() const {
    return is_floored.defined() || has_dividend.defined() || may_be_floored ||
           by_statistic || addend > 0;
  }

  // One bool on the count's device, if it has passed a floor.
  at::Tensor is_floored;
  // The same if a sum that was divided by a count is not 0. Where the count is
  // 0, the microbatch weighs nothing, and that sum would be lost.
  at::Tensor has_dividend;
  // The host has seen a count that may be 0, and has then divided a sum by 1.
  bool may_be_floored = false;
  // The very last count that it saw before that was 0.
  bool follows_zero = false;
  // Something that the loss is made of was divided by a statistic of the rows.
  bool by_statistic = false;
  // The largest number that has been added to a count on the way.
  double addend = 0;
};

// Whether the length of its result is a count of the data.
bool PicksByData(const OperatorCall& op);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_DIVISION_H_
