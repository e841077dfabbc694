#include "pipeloom/executor/observers/tracer.h"

#include "executor/src/observers/span_log.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {

Tracer::Tracer(Executor& executor, const TracerOptions& options)
    : log_(std::make_unique<internal::SpanLog>(
          executor,
          internal::SpanLog::Options{options.skip_steps, options.max_steps,
                                     /*details=*/true})) {}

Tracer::~Tracer() = default;

absl::StatusOr<Trace> Tracer::Collect() { return log_->Collect(); }
absl::StatusOr<Trace> Tracer::Gather() { return log_->Gather(); }

absl::Status Tracer::Write(std::string_view path) {
  PIPELOOM_ASSIGN_OR_RETURN(const Trace trace, Gather());
  return log_->WriteOnce(path, TraceToJson(trace));
}

}  // namespace pipeloom
