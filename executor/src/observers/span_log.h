// Times what the hooks report, for the tracer and the profiler.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_SPAN_LOG_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_SPAN_LOG_H_

#include <c10/core/Event.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/ir/trace.h"

namespace pipeloom::internal {

// On the CPU a send's span is its posting, and a receive's is the wait for it.
// On an accelerator each is its time on the comm stream.
class SpanLog {
 public:
  struct Options {
    int skip_steps = 0;
    int max_steps = 0;
    // Note shapes, and the host's other waits.
    bool details = false;
  };

  SpanLog(Executor& executor, const Options& options);
  SpanLog(const SpanLog&) = delete;
  ~SpanLog();

  // This rank's spans, and those of the whole pipeline.
  absl::StatusOr<Trace> Collect();
  absl::StatusOr<Trace> Gather();
  // Writes the file on rank 0 of replica 0.
  absl::Status WriteOnce(std::string_view path, std::string_view bytes) const;

 private:
  struct Timed {
    TraceSpan span;
    std::optional<c10::Event> start;
    std::optional<c10::Event> end;
    bool closed = false;
  };

  void Enter(const HookEvent& event);
  void Leave(const HookEvent& event);
  // Microseconds since the origin.
  double Now() const;

  Executor& executor_;
  const Options options_;
  const int64_t first_step_;
  const std::chrono::system_clock::time_point origin_;
  const std::chrono::steady_clock::time_point steady_origin_;
  std::deque<Timed> spans_;
  // The ids of the events that the host is inside, with their spans.
  std::vector<std::pair<uint64_t, Timed*>> open_;
  HookHandle pre_;
  HookHandle post_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_SPAN_LOG_H_
