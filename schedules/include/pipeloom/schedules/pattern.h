// Pattern files: a schedule for every size, described in a few lines.
//
//   # 1F1B
//   period = 3
//   F = s
//   B = 3*p - 2 - 2*s
//
// Each line gives one microbatch's timetable as an expression in the stage s,
// and microbatch k runs k periods later. docs/schedules.md has the language.

#ifndef PIPELOOM_SCHEDULES_PATTERN_H_
#define PIPELOOM_SCHEDULES_PATTERN_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/schedules/registry.h"

namespace pipeloom {

// Returns a generator called `name`, ready for Generate() or Registry::Add().
//
// Errors begin "NAME:LINE:COLUMN: ". Those that depend on the size, such as two
// actions in one slot or a division by zero, come when it generates. What it
// does generate is valid.
absl::StatusOr<Generator> ParsePattern(std::string_view text, std::string name);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_PATTERN_H_
