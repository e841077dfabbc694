// The examples of docs/hooks.md. observers_test.cc runs them, and checks that
// the page shows them as they are here.

#ifndef PIPELOOM_TESTS_EXECUTOR_HOOK_EXAMPLES_H_
#define PIPELOOM_TESTS_EXECUTOR_HOOK_EXAMPLES_H_

#include <cstdint>
#include <ostream>
#include <string>

#include "pipeloom/executor/executor.h"
#include "pipeloom/executor/observers/finite_check.h"
#include "pipeloom/executor/observers/profiler.h"
#include "pipeloom/executor/observers/tracer.h"

namespace pipeloom::examples {

inline HookHandle CountBytesSent(Executor& executor, int64_t& bytes) {
  return executor.hooks().AddPost([&bytes](const HookEvent& event) {
    if (event.kind == HookKind::kMessage && IsSend(event.action.kind)) {
      for (const at::Tensor& tensor : event.tensors) {
        if (tensor.defined()) bytes += tensor.nbytes();
      }
    }
    return absl::OkStatus();
  });
}

inline void LogFailure(Executor& executor, std::ostream& log) {
  executor.hooks().AddAbort(
      [&log](const absl::Status& reason) { log << reason.message() << "\n"; });
}

inline absl::Status CheckedStep(Executor& executor, const Batch& batch) {
  const HookHandle check = AddFiniteCheck(executor);
  absl::Status status = executor.Step(batch).status();
  check.Remove();
  return status;
}

inline absl::Status Measure(Executor& executor, const Batch& batch,
                            const std::string& folder) {
  Tracer tracer(executor, {.skip_steps = 1, .max_steps = 2});
  Profiler profiler(executor);
  absl::Status status;
  for (int step = 0; step < 5 && status.ok(); ++step) {
    status = executor.Step(batch).status();
  }
  status.Update(tracer.Write(folder + "/trace.json"));
  status.Update(profiler.Write(folder + "/costs.json"));
  return status;
}

}  // namespace pipeloom::examples

#endif  // PIPELOOM_TESTS_EXECUTOR_HOOK_EXAMPLES_H_
