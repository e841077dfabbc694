// From timed spans to costs, with little to pass between the ranks.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_COST_SURVEY_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_COST_SURVEY_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/trace.h"

namespace pipeloom::internal {

// What the other ranks need to know of one rank's trace.
std::string Survey(const Trace& trace);

// The costs, in milliseconds, from the surveys of a pipeline's ranks in their
// order. Returns FailedPrecondition if a stage has not been timed.
absl::StatusOr<Costs> CostsFrom(const std::vector<std::string>& surveys,
                                int num_stages, bool on_host);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_COST_SURVEY_H_
