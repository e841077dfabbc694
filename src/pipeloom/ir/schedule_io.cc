#include "pipeloom/ir/schedule_io.h"

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "pipeloom/ir/action_text.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/formats/csv.h"
#include "pipeloom/ir/formats/proto.h"
#include "pipeloom/ir/schedule_file.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/text.h"

namespace pipeloom {
namespace {

absl::StatusOr<Schedule> Parse(std::string bytes, const std::string& name) {
  ScheduleFile file = ParseScheduleFile(std::move(bytes), 1);
  if (file.errors.empty()) {
    if (file.schedule.name.empty()) file.schedule.name = name;
    return std::move(file.schedule);
  }
  const Diagnostic& error = file.errors.kept().front();
  std::string place = name;
  if (error.span) {
    const TextPosition at = PositionOf(file.text, error.span->offset);
    place = name.empty()
                ? absl::StrCat("line ", at.line, ", column ", at.column)
                : absl::StrCat(name, ":", at.line, ":", at.column);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(place, place.empty() ? "" : ": ", error.message,
                   error.remedy.empty() ? "" : " (" + error.remedy + ")"));
}

}  // namespace

std::optional<ScheduleFormat> ScheduleFormatOfPath(std::string_view path) {
  const std::string name = absl::AsciiStrToLower(std::string(path));
  if (name.ends_with(".csv")) return ScheduleFormat::kCsv;
  if (name.ends_with(".json")) return ScheduleFormat::kJson;
  if (name.ends_with(".pb") || name.ends_with(".binpb") ||
      name.ends_with(".proto")) {
    return ScheduleFormat::kProto;
  }
  return std::nullopt;
}

absl::StatusOr<Schedule> ParseSchedule(std::string_view bytes) {
  return Parse(std::string(bytes), "");
}

absl::StatusOr<Schedule> ReadSchedule(std::string_view path) {
  PIPELOOM_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
  return Parse(std::move(bytes), DisplayName(path));
}

absl::StatusOr<std::string> SerializeSchedule(const Schedule& schedule,
                                              ScheduleFormat format) {
  for (const std::vector<Action>& row : schedule.rows) {
    for (const Action& action : row) {
      if (IsWritable(action)) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          ToString(action), " is malformed, and would not read back"));
    }
  }
  return format == ScheduleFormat::kCsv
             ? formats::WriteCsv(schedule)
             : formats::WriteStoredSchedule(schedule, format);
}

}  // namespace pipeloom
