// From a schedule's name, or its file, to a Schedule.

#ifndef PIPELOOM_SCHEDULES_GENERATE_H_
#define PIPELOOM_SCHEDULES_GENERATE_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// `source` is NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK], the path of a
// schedule file, or "-" for standard input. A file's schedule is parsed, not
// verified.
absl::StatusOr<Schedule> LoadSchedule(std::string_view source);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_GENERATE_H_
