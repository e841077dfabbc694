// Keeps a trial from failing a kernel's assertion.
//
// Where the CPU throws, as for an index out of range, a GPU asserts, and can
// run nothing afterwards. A trial makes up rows, so that may befall any model.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_ASSERTION_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_ASSERTION_GUARD_H_

#include <string>
#include <utility>
#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/operator_tap.h"

namespace pipeloom::internal {

// Before each such operator of this thread, it waits for the device and looks
// at the operand. A callback cannot stop the call, so a bad operand has
// harmless values for as long as the guard lives.
class AssertionGuard {
 public:
  AssertionGuard() : tap_(*this) {}
  ~AssertionGuard();

  // Empty, unless the results are void.
  const std::string& fault() const { return fault_; }

 private:
  friend class OperatorTap<AssertionGuard>;

  static bool LooksInto(const OperatorCall& /*op*/) { return true; }
  void Expect(const OperatorCall& op);
  void See(const OperatorCall& /*op*/,
           const std::vector<c10::IValue>& /*outputs*/) {}

  // Each operand, and its own values.
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced_;
  std::string fault_;
  const OperatorTap<AssertionGuard> tap_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_ASSERTION_GUARD_H_
