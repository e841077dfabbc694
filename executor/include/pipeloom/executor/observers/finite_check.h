// Finds the first stage and microbatch to make a NaN or an infinity.

#ifndef PIPELOOM_EXECUTOR_OBSERVERS_FINITE_CHECK_H_
#define PIPELOOM_EXECUTOR_OBSERVERS_FINITE_CHECK_H_

#include <map>

#include "pipeloom/executor/executor.h"
#include "pipeloom/executor/hooks.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom {

struct FiniteCheckOptions {
  // Look only for NaN, as when masks of -inf cross stages.
  bool allow_infinity = false;
  // For each stage, the weights whose gradients are checked after W and B.
  std::map<int, Tensors> parameters;
};

// Checks what each compute action takes and gives, and fails the step with an
// error that names the first bad one. On the CPU it does so at once. On an
// accelerator it reads its findings once, at the step's end, which makes the
// host wait for the device there.
HookHandle AddFiniteCheck(Executor& executor, FiniteCheckOptions options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_OBSERVERS_FINITE_CHECK_H_
