// What a forward does besides computing its outputs.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_EFFECT_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_EFFECT_WATCH_H_

#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/operators/scoped_callback.h"
#include "executor/src/rows/by_memory.h"
#include "executor/src/rows/row_axis.h"

namespace pipeloom::internal {

// It serves one forward.
class EffectWatch {
 public:
  // While it lasts, the watch sees this thread's operators. It leaves out how
  // FSDP gathers weights, which a trial does without.
  class Scope {
   public:
    explicit Scope(EffectWatch& watch);

   private:
    OperatorTap<EffectWatch> operators_;
    const ScopedCallback ranges_;
  };

  // Writes to it are the forward's own affair.
  void Lend(const at::Tensor& tensor);

  // Whether it has run no backward and written to nothing
  // that it has neither made nor been lent.
  bool is_pure() const { return is_pure_; }
  bool has_collectives() const { return has_collectives_; }
  // Whether an operator has written to it, and whether a sum.
  bool HasSet(const at::Tensor& tensor) const;
  bool HoldsSum(const at::Tensor& tensor) const;

  static bool LooksInto(const OperatorCall& op) {
    return IsComposite(op.handle());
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
  bool has_collectives_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_EFFECT_WATCH_H_
