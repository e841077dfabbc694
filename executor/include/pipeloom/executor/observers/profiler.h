// Measures a real run's costs, for `pipeloom simulate` and `pipeloom tune`.

#ifndef PIPELOOM_EXECUTOR_OBSERVERS_PROFILER_H_
#define PIPELOOM_EXECUTOR_OBSERVERS_PROFILER_H_

#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/ir/costs.h"

namespace pipeloom {

namespace internal {
class SpanLog;
}  // namespace internal

struct ProfilerOptions {
  // The number of training steps to let pass first, while caches warm up.
  int skip_steps = 1;
  // The number of training steps to measure. Memory grows with it.
  int max_steps = 20;
};

// Times the training steps that `executor` runs while the profiler exists. On
// an accelerator it times with events, and waits for nothing during a step.
//
// Make it, use it and destroy it between steps, on the thread that runs them,
// and before the executor is destroyed.
class Profiler {
 public:
  explicit Profiler(Executor& executor, const ProfilerOptions& options = {});
  ~Profiler();

  // Each stage's median times and the message delay, in milliseconds. Every
  // rank of the pipeline calls this. A stage that runs only whole backwards is
  // given half of one for I and half for W; the first stage, all for W. Memory
  // keeps its nominal costs.
  //
  // Returns FailedPrecondition if no step has been measured.
  absl::StatusOr<Costs> Gather();

  // Gathers, and has rank 0 of replica 0 write a costs file to `path`.
  absl::Status Write(std::string_view path);

 private:
  Executor& executor_;
  std::unique_ptr<internal::SpanLog> log_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_OBSERVERS_PROFILER_H_
