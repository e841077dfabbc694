// Follows a count of the data into a loss that divides by it.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_DIVISION_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_DIVISION_WATCH_H_

#include <utility>
#include <vector>

#include "executor/src/loss/op_note.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

// It serves an OpWatch, whose `notes` must outlive it.
class DivisionWatch {
 public:
  explicit DivisionWatch(const OpNotes& notes) : notes_(notes) {}

  // The host has learnt a count.
  void ReadCount(double count, at::Tensor is_floored = {});
  // It has only compared one, as Python's max(count, 1) does.
  void CompareCount(const Tensors& statistics);
  Division Follow(const OperatorCall& op, const at::Tensor& result) const;

 private:
  // In another way than by dividing a sum.
  bool IsMeanOverCount(const OperatorCall& op) const;

  const OpNotes& notes_;
  // What it means to divide by a number that the host has read, or made of one.
  std::vector<std::pair<double, Division>> reads_;
  bool latest_is_zero_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_DIVISION_WATCH_H_
