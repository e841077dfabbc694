// Takes back what a tried loss function writes to the trainer's tensors, such
// as a meter's counts or a queue of features.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_UNDONE_WRITES_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_UNDONE_WRITES_H_

#include <optional>
#include <utility>
#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/rows/by_memory.h"

namespace pipeloom::internal {

// It sees this thread's operators until Stop(), and puts the values back when
// it is destroyed.
class UndoneWrites {
 public:
  // Writes to the `lent` tensors may stay.
  explicit UndoneWrites(const Tensors& lent);
  ~UndoneWrites();
  UndoneWrites(const UndoneWrites&) = delete;
  UndoneWrites& operator=(const UndoneWrites&) = delete;

  void Stop() { tap_.reset(); }

 private:
  friend class OperatorTap<UndoneWrites>;

  static bool LooksInto(const OperatorCall& op) { return !op.IsAten(); }
  void Expect(const OperatorCall& op);
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

  ByMemory<bool> own_;
  // Each tensor, and its values before a write.
  std::vector<std::pair<at::Tensor, at::Tensor>> kept_;
  std::optional<OperatorTap<UndoneWrites>> tap_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_UNDONE_WRITES_H_
