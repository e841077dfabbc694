#include "ir/src/formats/schedule_file.h"

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/src/formats/csv.h"
#include "ir/src/formats/proto.h"
#include "pipeloom/ir/limits.h"
#include "support/text.h"

namespace pipeloom {
namespace {

// A CSV file's title may start with '[', but not with "[[", "[{" or "[\"".
bool LooksLikeJson(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  // Behind a comment or a fence it is broken JSON, and no CSV with a title.
  if (text.substr(0, 512).find("\"pipeloom.schedule\"") != text.npos)
    return true;
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return false;
  if (text[first] != '[') return text[first] == '{';
  const size_t second = text.find_first_not_of(kSpace, first + 1);
  return second != std::string_view::npos &&
         std::string_view("[{\"").find(text[second]) != std::string_view::npos;
}

}  // namespace

std::optional<TextSpan> ScheduleFile::SpanOf(ActionRef at) const {
  if (at.rank < 0 || at.rank >= cells.size()) return std::nullopt;
  const std::vector<Cell>& row = cells[at.rank];
  const size_t index = at.index == kNone ? row.size() - 1 : at.index;
  if (index >= row.size()) return std::nullopt;
  return TextSpan{row[index].offset, row[index].length};
}

ScheduleFile ParseScheduleFile(std::string bytes, int max_errors) {
  ScheduleFile file{.errors = DiagnosticList(max_errors)};
  const auto fail = [&](DiagnosticCode code, std::string message) {
    file.errors.Add([&] {
      return Diagnostic{.code = code, .message = std::move(message)};
    });
  };
  if (bytes.size() > kMaxFileBytes) {
    fail(DiagnosticCode::kLimit,
         absl::StrCat("the file is larger than the limit of ", kMaxFileBytes,
                      " bytes"));
    return file;
  }
  if (formats::IsStoredBinary(bytes)) {
    file.format = ScheduleFormat::kProto;
    formats::ReadBinarySchedule(bytes, file);
    return file;
  }
  const std::string start = bytes.substr(0, 4);
  absl::StatusOr<std::string> text = DecodeText(std::move(bytes));
  if (!text.ok()) {
    fail(DiagnosticCode::kSyntax, std::string(text.status().message()));
    return file;
  }
  file.text = *std::move(text);
  if (LooksLikeJson(file.text)) {
    file.format = ScheduleFormat::kJson;
    formats::ReadJsonSchedule(file);
    return file;
  }
  if (!file.text.starts_with(start))
    file.liberties.push_back({"a byte order mark, or UTF-16", {}});
  formats::ReadCsv(file);
  return file;
}

}  // namespace pipeloom
