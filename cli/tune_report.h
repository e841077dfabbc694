// What `tune` tells its user.

#ifndef PIPELOOM_CLI_TUNE_REPORT_H_
#define PIPELOOM_CLI_TUNE_REPORT_H_

#include <string>

#include "pipeloom/schedules/tune.h"

namespace pipeloom {

// The result beside each named schedule, with their gaps to the lower bound,
// and the layers of each stage.
std::string TuneReportAsText(const TuneResult& result);
// {"objective", "value", "lower_bound", "peak_memory", "stages_per_rank",
// "stop", "iterations", "layout", "named": [{"name", "value", "peak_memory",
// "fits", "recompute"}]}.
std::string TuneReportAsJson(const TuneResult& result);

}  // namespace pipeloom

#endif  // PIPELOOM_CLI_TUNE_REPORT_H_
