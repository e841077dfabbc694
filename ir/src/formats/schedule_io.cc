#include "pipeloom/ir/schedule_io.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "ir/src/formats/action_text.h"
#include "ir/src/formats/csv.h"
#include "ir/src/formats/proto.h"
#include "ir/src/formats/schedule_file.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

std::string Describe(const Diagnostic& diagnostic, const ScheduleFile& file,
                     const std::string& name) {
  std::string place = name;
  if (diagnostic.span) {
    const TextPosition at = PositionOf(file.text, diagnostic.span->offset);
    place = name.empty()
                ? absl::StrCat("line ", at.line, ", column ", at.column)
                : absl::StrCat(name, ":", at.line, ":", at.column);
  }
  return absl::StrCat(
      place, place.empty() ? "" : ": ", diagnostic.message,
      diagnostic.remedy.empty() ? "" : " (" + diagnostic.remedy + ")");
}

absl::StatusOr<Schedule> TakeSchedule(ScheduleFile file,
                                      const std::string& name) {
  if (!file.errors.empty()) {
    return absl::InvalidArgumentError(
        Describe(file.errors.kept().front(), file, name));
  }
  if (file.schedule.name.empty()) file.schedule.name = name;
  return std::move(file.schedule);
}

}  // namespace

std::optional<ScheduleFormat> ScheduleFormatOfPath(std::string_view path) {
  const auto format =
      FormatOfEnding(std::string(path), {"csv", "json", "proto"}, "");
  if (!format.ok()) return std::nullopt;
  if (*format == "csv") return ScheduleFormat::kCsv;
  return *format == "json" ? ScheduleFormat::kJson : ScheduleFormat::kProto;
}

absl::StatusOr<Schedule> ParseSchedule(std::string_view bytes) {
  return TakeSchedule(ParseScheduleFile(std::string(bytes), 1), "");
}

absl::StatusOr<Schedule> ReadSchedule(std::string_view path,
                                      std::vector<std::string>* warnings) {
  PIPELOOM_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
  return ParseSchedule(std::move(bytes), DisplayName(path), warnings);
}

absl::StatusOr<Schedule> ParseSchedule(std::string bytes,
                                       const std::string& name,
                                       std::vector<std::string>* warnings) {
  ScheduleFile file = ParseScheduleFile(std::move(bytes), 1);
  if (warnings != nullptr && file.errors.empty()) {
    for (const Diagnostic& warning : file.warnings) {
      // Notes only serve to explain errors.
      if (warning.severity != Severity::kNote ||
          !FindFaults(file.schedule, {.advise = false}).errors.empty())
        warnings->push_back(Describe(warning, file, name));
    }
  }
  return TakeSchedule(std::move(file), name);
}

std::vector<std::string> RemarksOf(std::string bytes) {
  ScheduleFile file = ParseScheduleFile(std::move(bytes), 1);
  if (!file.schedule.name.empty()) return {"name: " + file.schedule.name};
  if (!file.has_remarks) return {};
  for (const std::vector<ScheduleFile::Cell>& row : file.cells) {
    for (const auto [offset, length] : row)
      file.text.replace(offset, length, length, ',');
  }
  std::vector<std::string> remarks;
  for (const absl::string_view line :
       absl::StrSplit(file.text, absl::ByAnyChar("\r\n"))) {
    std::string remark;
    const size_t comment = std::min(line.find('#'), line.size());
    for (const absl::string_view word :
         absl::StrSplit(line.substr(0, comment), absl::ByAnyChar(",;\t|\" "),
                        absl::SkipEmpty()))
      absl::StrAppend(&remark, word, " ");
    absl::StrAppend(&remark, line.substr(comment));
    absl::StripTrailingAsciiWhitespace(&remark);
    if (!remark.empty()) remarks.push_back(std::move(remark));
  }
  return remarks;
}

absl::StatusOr<std::string> RewriteSchedule(std::string old,
                                            std::string bytes) {
  const ScheduleFile before = ParseScheduleFile(std::move(old), 1);
  const ScheduleFile after = ParseScheduleFile(bytes, 1);
  if (!after.errors.empty()) {
    return absl::InvalidArgumentError(
        "a picture would replace the schedule that it shows");
  }
  if (!before.has_remarks) return bytes;
  if (before.is_table || after.format != ScheduleFormat::kCsv ||
      before.cells.size() != after.cells.size() ||
      std::ranges::any_of(before.cells,
                          [](auto& row) { return row.empty(); })) {
    return absl::InvalidArgumentError(
        "the comments, titles or labels in it would be lost; write another "
        "file");
  }
  return formats::ReplaceRows(before, after.schedule);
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
