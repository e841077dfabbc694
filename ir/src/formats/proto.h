// A schedule's protobuf form. Not a public interface: use schedule_io.h.

#ifndef PIPELOOM_IR_SRC_FORMATS_PROTO_H_
#define PIPELOOM_IR_SRC_FORMATS_PROTO_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "ir/src/formats/schedule_file.h"

namespace pipeloom::formats {

// Whether `bytes` are a binary file of ours, or the start of one.
bool IsStoredBinary(std::string_view bytes);

void ReadBinarySchedule(std::string_view bytes, ScheduleFile& file);
// Fills in `file` from its `text`.
void ReadJsonSchedule(ScheduleFile& file);

// The actions must be writable.
absl::StatusOr<std::string> WriteStoredSchedule(const Schedule& schedule,
                                                ScheduleFormat format);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_PROTO_H_
