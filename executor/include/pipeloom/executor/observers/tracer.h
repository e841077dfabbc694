// Records a timeline of a real run, for Perfetto.

#ifndef PIPELOOM_EXECUTOR_OBSERVERS_TRACER_H_
#define PIPELOOM_EXECUTOR_OBSERVERS_TRACER_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/ir/trace.h"

namespace pipeloom {

namespace internal {
class SpanLog;
}  // namespace internal

struct TracerOptions {
  // The number of training steps to let pass first.
  int skip_steps = 0;
  // The number of training steps to record. Memory grows with it.
  int max_steps = 20;
};

// Records the training steps that `executor` runs while the tracer exists. On
// an accelerator it times with events, and waits for nothing during a step.
//
// Make it, use it and destroy it between steps, on the thread that runs them,
// and before the executor is destroyed.
class Tracer {
 public:
  explicit Tracer(Executor& executor, const TracerOptions& options = {});
  ~Tracer();

  // This rank's timeline so far. Waits for the device.
  absl::StatusOr<Trace> Collect();

  // The timelines of the whole pipeline, merged. Every rank of it calls this.
  absl::StatusOr<Trace> Gather();

  // Gathers, and has rank 0 of replica 0 write Perfetto's JSON to `path`.
  absl::Status Write(std::string_view path);

 private:
  Executor& executor_;
  std::unique_ptr<internal::SpanLog> log_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_OBSERVERS_TRACER_H_
