// Schedules to and from files. docs/formats.md describes the formats.

#ifndef PIPELOOM_IR_SCHEDULE_IO_H_
#define PIPELOOM_IR_SCHEDULE_IO_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

enum class ScheduleFormat {
  kCsv,    // PyTorch's: a row for each rank, a cell for each action
  kJson,   // the protobuf form as JSON
  kProto,  // the protobuf form in binary
};

// The format that a file's ending stands for, in any letter case: .csv, .json,
// or one of .pb, .binpb and .proto.
std::optional<ScheduleFormat> ScheduleFormatOfPath(std::string_view path);

// Reads any of the formats, telling them apart by content. The schedule is
// parsed, not verified. Returns InvalidArgument with the line and column.
absl::StatusOr<Schedule> ParseSchedule(std::string_view bytes);

// The same, from a file or "-", which names errors and an unnamed schedule.
// Returns NotFound for a missing file.
//
// `warnings` gets a line, with its place, for what the reader passed over or
// reinterpreted, such as a row without an action. Show them to the user.
absl::StatusOr<Schedule> ReadSchedule(
    std::string_view path, std::vector<std::string>* warnings = nullptr);

// ReadSchedule() for the `bytes` of a file, which is called `name`.
absl::StatusOr<Schedule> ParseSchedule(std::string bytes,
                                       const std::string& name,
                                       std::vector<std::string>* warnings);

// What a schedule file says besides its actions, line by line: its comments,
// titles and labels, or its name.
std::vector<std::string> RemarksOf(std::string bytes);

// Returns InvalidArgument for a schedule that would read back as another, such
// as one with skip connections in CSV. CSV drops the name.
absl::StatusOr<std::string> SerializeSchedule(const Schedule& schedule,
                                              ScheduleFormat format);

// What to write in place of the schedule file `old`, so that it holds the
// schedule `bytes` and keeps its comments, titles and labels. Returns
// InvalidArgument if `bytes` are no schedule, or if those would be lost.
absl::StatusOr<std::string> RewriteSchedule(std::string old, std::string bytes);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SCHEDULE_IO_H_
