// Keeps a trial from failing a kernel's assertion.
//
// Where the CPU throws, as for an index out of range, a GPU asserts, and can
// run nothing afterwards. A trial makes up rows, so that may befall any model.

#ifndef PIPELOOM_EXECUTOR_SRC_OPERATORS_ASSERTION_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_OPERATORS_ASSERTION_GUARD_H_

#include <ATen/record_function.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/scoped_callback.h"

namespace pipeloom::internal {

// Before each such operator of this thread, it waits for the device and looks
// at the operand. A callback cannot stop the call, so a bad operand has
// harmless values for as long as the guard lives.
class AssertionGuard {
 public:
  AssertionGuard();
  ~AssertionGuard();

  // Empty, unless the results are void.
  const std::string& fault() const { return fault_; }

 private:
  static std::unique_ptr<at::ObserverContext> Enter(
      const at::RecordFunction& call);
  void See(const OperatorCall& op);

  const ScopedCallback callback_;
  AssertionGuard* const outer_;
  // Each operand, and its own values.
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced_;
  std::string fault_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OPERATORS_ASSERTION_GUARD_H_
