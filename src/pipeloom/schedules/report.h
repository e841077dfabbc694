// What `list` and `tune` tell their user.

#ifndef PIPELOOM_SCHEDULES_REPORT_H_
#define PIPELOOM_SCHEDULES_REPORT_H_

#include <string>

#include "pipeloom/schedules/registry.h"
#include "pipeloom/schedules/tune.h"

namespace pipeloom {

// A line for each schedule, with its bubble and its memory.
std::string ListAsText(const Registry& registry);
// {"schedules": [{"name", "aliases", "summary", "bubble", "memory",
// "forward_only", "stages_per_rank": {"min", "max", "default"}}]}. A null "max"
// means no limit.
std::string ListAsJson(const Registry& registry);

// The result beside each named schedule, with their gaps to the lower bound,
// and the layers of each stage.
std::string TuneReportAsText(const TuneResult& result);
// {"objective", "value", "lower_bound", "peak_memory", "stages_per_rank",
// "stop", "iterations", "named": [{"name", "value", "peak_memory", "fits"}]}.
std::string TuneReportAsJson(const TuneResult& result);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_REPORT_H_
