#include "pipeloom/executor/observers/profiler.h"

#include <string>
#include <vector>

#include "executor/src/observers/cost_survey.h"
#include "executor/src/observers/span_log.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {

Profiler::Profiler(Executor& executor, const ProfilerOptions& options)
    : executor_(executor),
      log_(std::make_unique<internal::SpanLog>(
          executor, options.skip_steps, options.max_steps, /*details=*/false)) {
}

Profiler::~Profiler() = default;

absl::StatusOr<Costs> Profiler::Gather() {
  PIPELOOM_ASSIGN_OR_RETURN(const Trace trace,
                            internal::CollectOrAbort(*log_, executor_));
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> surveys,
                            executor_.Gather(internal::Survey(trace)));
  return internal::CostsFrom(surveys, executor_.plan().num_stages(),
                             !executor_.transport().stream());
}

absl::Status Profiler::Write(std::string_view path) {
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, Gather());
  return internal::WriteOnce(executor_, path, SerializeCosts(costs));
}

}  // namespace pipeloom
