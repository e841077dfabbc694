// What a forward does besides computing its outputs.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_EFFECT_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_EFFECT_WATCH_H_

#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/by_memory.h"
#include "executor/src/rows/row_axis.h"

namespace pipeloom::internal {

// It serves one forward, under an OperatorTap.
class EffectWatch {
 public:
  // Writes to it are the forward's own affair.
  void Lend(const at::Tensor& tensor);

  // Whether it has called no collective, run no backward and written to nothing
  // that it has neither made nor been lent.
  bool is_pure() const { return is_pure_; }
  // Whether an operator has written to it, and whether a sum.
  bool HasSet(const at::Tensor& tensor) const;
  bool HoldsSum(const at::Tensor& tensor) const;

  static bool LooksInto(const c10::OperatorHandle& handle) {
    return IsComposite(handle);
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  struct Memory {
    bool is_own = false;
    bool is_set = false;
    bool holds_sum = false;
  };

  ByMemory<Memory> memory_;
  bool is_pure_ = true;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_EFFECT_WATCH_H_
