// A schedule's protobuf form. Not a public interface: use schedule_io.h.

#ifndef PIPELOOM_IR_SRC_FORMATS_PROTO_H_
#define PIPELOOM_IR_SRC_FORMATS_PROTO_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "ir/src/formats/schedule_file.h"

namespace pipeloom::formats {

// Whether `bytes` start as a binary file of ours does: with field 1, a string
// that begins "pipeloom.".
inline bool IsStoredBinary(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x0A' && bytes[1] < ' ' &&
         bytes.substr(2).starts_with("pipeloom.") &&
         bytes.substr(2).find('\x10') == static_cast<size_t>(bytes[1]);
}

void ReadBinarySchedule(std::string_view bytes, ScheduleFile& file);
// Fills in `file` from its `text`.
void ReadJsonSchedule(ScheduleFile& file);

// The actions must be writable.
absl::StatusOr<std::string> WriteStoredSchedule(const Schedule& schedule,
                                                ScheduleFormat format);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_PROTO_H_
