// A weight's hooks run for each microbatch, and not once for their sum. That
// comes to the same only for some hooks.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_HOOK_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_HOOK_GUARD_H_

#include <string>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// While it lasts, a backward fails if the hooks of `weight` clip or normalise
// its gradient or add to it, or if they scale what has been accumulated.
class HookGuard {
 public:
  static bool IsNeeded(const at::Tensor& weight);

  // `name` is for the message. After the weight's last pass, hooks may do
  // anything to the sum.
  HookGuard(at::Tensor weight, const std::string& name, bool is_last);
  ~HookGuard();
  HookGuard(const HookGuard&) = delete;
  HookGuard& operator=(const HookGuard&) = delete;

 private:
  const at::Tensor weight_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_HOOK_GUARD_H_
