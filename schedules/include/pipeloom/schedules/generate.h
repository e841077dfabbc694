// From a schedule's name, or its file, to a Schedule.

#ifndef PIPELOOM_SCHEDULES_GENERATE_H_
#define PIPELOOM_SCHEDULES_GENERATE_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

class Registry;

// `source` is NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK][,g=GROUP], the
// path of a schedule file, or "-" for standard input. A file's schedule is
// parsed, not verified.
//
// NAME is in Registry::Global() (see registry.h), or is the path of a pattern
// file, which ends in ".loom". `warnings` is as for ReadSchedule().
absl::StatusOr<Schedule> LoadSchedule(
    std::string_view source, std::vector<std::string>* warnings = nullptr);
absl::StatusOr<Schedule> LoadSchedule(
    std::string_view source, const Registry& registry,
    std::vector<std::string>* warnings = nullptr);

// Whether LoadSchedule() reads `source` as a schedule file or standard input,
// where actions have a line and a column, rather than generating it. The file
// need not exist. One that does wins over a name of the same spelling.
bool IsScheduleFile(std::string_view source);

// The schedule file or pattern that `source` names, "-", or else nothing.
std::string FileOfSource(std::string_view source);

// LoadSchedule() of a pattern `source`, whose file holds `bytes`.
absl::StatusOr<Schedule> GenerateFromPattern(std::string_view source,
                                             std::string bytes);

// The sources that one stands for, in which a size may be a range, as in
// "m=16..64", and the name may be "all", for every one in Registry::Global().
// Some may name sizes that their schedules do not take. Any other source stands
// for itself.
absl::StatusOr<std::vector<std::string>> ExpandSource(std::string_view source);

// Parses "p=4,m=8,v=2,g=4", in any order. A key that is left out gives zero.
// ScheduleSize is in registry.h.
struct ScheduleSize;
absl::StatusOr<ScheduleSize> ParseScheduleSize(std::string_view text);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_GENERATE_H_
