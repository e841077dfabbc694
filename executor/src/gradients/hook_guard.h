// A weight's hook gets each microbatch's gradient, and not their sum. That
// comes to the same only if the hook is linear.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_HOOK_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_HOOK_GUARD_H_

#include <string>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// While it lasts, a backward fails if the hooks of `weight` return what they
// have clipped, normalised or mixed with random numbers.
class HookGuard {
 public:
  static bool IsNeeded(const at::Tensor& weight);

  // `name` is for the message.
  HookGuard(at::Tensor weight, std::string name);
  ~HookGuard();
  HookGuard(const HookGuard&) = delete;
  HookGuard& operator=(const HookGuard&) = delete;

 private:
  const at::Tensor weight_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_HOOK_GUARD_H_
