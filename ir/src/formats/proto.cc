#include "ir/src/formats/proto.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/formats/action_text.h"
#include "ir/src/formats/stored.h"
#include "pipeloom/ir/limits.h"

namespace pipeloom::formats {
namespace {

constexpr formats::StoredFormat kScheduleFormat = {"pipeloom.schedule", 2};

// The actions of a valid JSON schedule are its only strings that lie within
// four brackets: {"rows": [{"actions": ["0F0"]}]}.
std::vector<ScheduleFile::Cell> FindActions(std::string_view text) {
  std::vector<ScheduleFile::Cell> cells;
  int depth = 0;
  for (uint32_t at = 0; at < text.size(); ++at) {
    depth += (text[at] == '{' || text[at] == '[') -
             (text[at] == '}' || text[at] == ']');
    if (text[at] != '"') continue;
    const uint32_t start = ++at;
    while (text[at] != '"') at += text[at] == '\\' ? 2 : 1;
    if (depth == 4) cells.push_back({start, at - start});
  }
  return cells;
}

void Load(const stored::Schedule& stored, ScheduleFile& file) {
  int64_t actions = 0;
  for (const stored::Row& row : stored.rows()) actions += row.actions_size();
  if (actions > kMaxActions || stored.rows_size() > kMaxRanks) {
    return file.errors.Add([&] {
      return Diagnostic{
          .code = DiagnosticCode::kLimit,
          .message = absl::StrFormat(
              "the file has %d ranks and %d actions; the limits "
              "are %d and %d",
              stored.rows_size(), actions, kMaxRanks, kMaxActions)};
    });
  }
  LoadLayout(stored, file.schedule);
  const std::vector<ScheduleFile::Cell> cells = FindActions(file.text);
  auto next_cell = cells.begin();
  for (int rank = 0; rank < stored.rows_size(); ++rank) {
    const stored::Row& texts = stored.rows(rank);
    if (std::cmp_equal(cells.size(), actions)) {
      file.cells.emplace_back(next_cell, next_cell + texts.actions_size());
      next_cell += texts.actions_size();
    }
    std::vector<Action>& row = file.schedule.rows.emplace_back();
    row.reserve(texts.actions_size());
    for (int index = 0; index < texts.actions_size(); ++index) {
      Spelling spelling;
      absl::StatusOr<Action> action =
          ParseAction(texts.actions(index), &spelling);
      if (action.ok() && spelling.old_backward) {
        action = absl::InvalidArgumentError(
            Quoted(texts.actions(index)) +
            " is older PyTorch's CSV; a full backward is B here");
      }
      if (action.ok()) {
        row.push_back(*action);
        continue;
      }
      file.errors.Add([&] {
        return Diagnostic{.code = absl::IsOutOfRange(action.status())
                                      ? DiagnosticCode::kLimit
                                      : DiagnosticCode::kSyntax,
                          .message = std::string(action.status().message()),
                          .at = {rank, kNone},
                          .span = file.SpanOf({rank, index})};
      });
    }
  }
}

void Finish(std::optional<Diagnostic> fault, const stored::Schedule& stored,
            ScheduleFile& file) {
  if (fault) {
    file.errors.Add([&] { return *std::move(fault); });
  } else {
    Load(stored, file);
  }
}

}  // namespace

bool IsStoredBinary(std::string_view bytes) {
  // Field 1 is a string that begins so. Other writers may put it anywhere.
  const size_t name = bytes.find("pipeloom.");
  if (name == std::string_view::npos) return false;
  if (name == 2 && bytes[0] == '\x0A' && bytes[1] < ' ' &&
      bytes.substr(2).find('\x10') == static_cast<size_t>(bytes[1])) {
    return true;
  }
  stored::Header header;
  return bytes.size() <= kMaxFileBytes &&
         header.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) &&
         header.format().starts_with("pipeloom.");
}

void ReadBinarySchedule(std::string_view bytes, ScheduleFile& file) {
  stored::Schedule stored;
  Finish(DecodeBinary(bytes, kScheduleFormat, stored), stored, file);
}

void ReadJsonSchedule(ScheduleFile& file) {
  stored::Schedule stored;
  Finish(DecodeJson(file.text, kScheduleFormat, stored), stored, file);
}

absl::StatusOr<std::string> WriteStoredSchedule(const Schedule& schedule,
                                                ScheduleFormat format) {
  stored::Schedule stored;
  StoreLayout(schedule, kScheduleFormat, stored);
  if (HasCopies(schedule)) stored.set_version(2);
  for (const std::vector<Action>& row : schedule.rows) {
    stored::Row& texts = *stored.add_rows();
    for (const Action& action : row) texts.add_actions(ToString(action));
  }
  return format == ScheduleFormat::kJson ? EncodeJson(stored)
                                         : EncodeBinary(stored);
}

}  // namespace pipeloom::formats
