#include "pipeloom/executor/observers/tracer.h"

#include "executor/src/observers/span_log.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {

Tracer::Tracer(Executor& executor, const TracerOptions& options)
    : executor_(executor),
      log_(std::make_unique<internal::SpanLog>(
          executor, options.skip_steps, options.max_steps, /*details=*/true)) {}

Tracer::~Tracer() = default;

absl::StatusOr<Trace> Tracer::Collect() {
  return internal::CollectOrAbort(*log_, executor_);
}

absl::StatusOr<Trace> Tracer::Gather() {
  PIPELOOM_ASSIGN_OR_RETURN(const Trace mine, Collect());
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> texts,
                            executor_.Gather(TraceToJson(mine)));
  std::vector<Trace> traces;
  for (const std::string& text : texts) {
    PIPELOOM_ASSIGN_OR_RETURN(traces.emplace_back(), ParseTrace(text));
  }
  return MergeTraces(std::move(traces));
}

absl::Status Tracer::Write(std::string_view path) {
  PIPELOOM_ASSIGN_OR_RETURN(const Trace trace, Gather());
  if (trace.spans.empty()) {
    return absl::FailedPreconditionError(
        "no training step has been traced, so there is nothing to write");
  }
  return internal::WriteOnce(executor_, path, TraceToJson(trace));
}

}  // namespace pipeloom
