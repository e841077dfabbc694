// Times what the hooks report, for the tracer and the profiler.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_SPAN_LOG_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_SPAN_LOG_H_

#include <c10/core/Event.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/ir/trace.h"

namespace pipeloom::internal {

// On the CPU a send's span is its posting, and a receive's is the wait for it.
// On an accelerator each is its time on its queue.
class SpanLog {
 public:
  // Times the events for which `wanted` holds. With `details` it notes shapes,
  // and the host's other waits.
  SpanLog(Hooks& hooks, std::function<bool(const HookEvent&)> wanted,
          bool details);
  // The same for some of the executor's next training steps.
  SpanLog(Executor& executor, int skip_steps, int max_steps, bool details);
  SpanLog(const SpanLog&) = delete;
  ~SpanLog();

  // This rank's spans. Its device must be idle.
  absl::StatusOr<Trace> Collect(const Transport& transport) const;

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

  const std::function<bool(const HookEvent&)> wanted_;
  const bool details_;
  const std::chrono::system_clock::time_point origin_;
  const std::chrono::steady_clock::time_point steady_origin_;
  std::deque<Timed> spans_;
  // The ids of the events that the host is inside, with their spans.
  std::vector<std::pair<uint64_t, Timed*>> open_;
  HookHandle pre_;
  HookHandle post_;
};

// The log's spans, once the device is idle. A failure aborts the executor,
// since the other ranks may be about to wait for this one's part.
absl::StatusOr<Trace> CollectOrAbort(const SpanLog& log, Executor& executor);

// Writes the file on rank 0 of replica 0.
absl::Status WriteOnce(const Executor& executor, std::string_view path,
                       std::string_view bytes);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_SPAN_LOG_H_
