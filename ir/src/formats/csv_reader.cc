#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/action_text.h"
#include "ir/src/formats/csv.h"
#include "ir/src/formats/csv_scanner.h"
#include "ir/src/formats/step_table.h"
#include "pipeloom/ir/limits.h"
#include "support/text.h"

namespace pipeloom::formats {
namespace {

constexpr char kCellRemedy[] =
    "a cell is a stage, a kind and a microbatch, such as 0F3 or 2SEND_B1, or "
    "is empty for an idle slot";

constexpr char kOtherSeparator[] = "a separator other than a comma";

// "Rank 3", "gpu_3", or a bare "3". "Rank 3: 0F0" has a `rest`.
struct Label {
  int number = 0;
  bool worded = false;
  std::string_view rest;
};

std::optional<Label> ParseLabel(std::string_view text) {
  const auto skip = [&](std::string_view any) {
    text.remove_prefix(std::min(text.find_first_not_of(any), text.size()));
  };
  const std::string start =
      absl::AsciiStrToLower(std::string(text.substr(0, 8)));
  Label label;
  for (std::string_view word :
       {"pp rank", "pp_rank", "rank", "device", "gpu"}) {
    if (!start.starts_with(word)) continue;
    label.worded = true;
    text.remove_prefix(word.size());
    skip(" _-=");
    break;
  }
  if (text.empty() || !absl::ascii_isdigit(text[0])) return std::nullopt;
  for (; !text.empty() && absl::ascii_isdigit(text[0]); text.remove_prefix(1)) {
    label.number = label.number * 10 + (text[0] - '0');
    if (label.number > kMaxRanks) return std::nullopt;
  }
  const bool has_colon = text.starts_with(':');
  const bool has_space = text.starts_with(' ');
  skip(": ");
  label.rest = text;
  if ((has_colon || !text.empty()) &&
      !(label.worded && (has_colon || (has_space && LooksLikeAction(text))))) {
    return std::nullopt;
  }
  return label;
}

// Such as "2-F-0" or "fwd0".
bool IsCode(std::string_view text) {
  return text.find(' ') == std::string_view::npos &&
         std::ranges::any_of(text, absl::ascii_isdigit) &&
         std::ranges::any_of(text, absl::ascii_isalpha);
}

// The backward that `action` is or holds, if any.
ActionKind& LastKind(Action& action) {
  return action.kind == ActionKind::kOverlap ? action.other_kind : action.kind;
}

class CsvReader {
 public:
  explicit CsvReader(ScheduleFile& file)
      : file_(file), rows_(file.schedule.rows), scanner_(file.text) {}

  void Run() {
    const std::optional<StepTable> table = FindStepTable(file_.text);
    if (table) ReadTable(*table);
    while (!table && !scanner_.done() && !stopped_) {
      if (!SkipIfNoRank()) ReadRank();
    }
    RefuseLoneLabel();
    if (file_.errors.empty() && actions_ == 0) {
      Fail(
          std::string_view(file_.text).substr(0, 0),
          file_.text.empty() ? "the file is empty" : "the file holds no action",
          kCellRemedy);
    }
    if (!file_.errors.empty()) return;
    ResolveDialect();
    InferSizes(rows_, file_.schedule);
    if (idle_slot_ && other_than_compute_)
      Allow(*idle_slot_, "an empty cell in a file with messages");
  }

 private:
  TextSpan SpanOf(std::string_view part) const {
    return {static_cast<size_t>(part.data() - file_.text.data()), part.size()};
  }

  void Fail(std::string_view at, std::string message, std::string remedy,
            DiagnosticCode code = DiagnosticCode::kSyntax) {
    file_.errors.Add([&] {
      return Diagnostic{.code = code,
                        .message = std::move(message),
                        .span = SpanOf(at),
                        .remedy = std::move(remedy)};
    });
    // Text that is broken throughout is not worth reading to its end.
    stopped_ |= file_.errors.omitted() >= 1000;
  }

  void StopAtLimit(std::string_view at, int limit, const char* what) {
    Fail(
        at,
        absl::StrFormat("the file has more than %d %s, the limit", limit, what),
        "", DiagnosticCode::kLimit);
    stopped_ = true;
  }

  void Allow(std::string_view at, std::string_view what) {
    if (std::ranges::count(file_.liberties, what, &Liberty::what) == 0)
      file_.liberties.push_back({std::string(what), SpanOf(at)});
  }

  // For what is no part of the schedule, and would be lost with the file.
  void AllowRemark(std::string_view at, std::string_view what) {
    file_.has_remarks = true;
    Allow(at, what);
  }

  void ReadTable(const StepTable& table) {
    AllowRemark(table.header, "a table with a column for each rank");
    file_.is_table = true;
    if (table.columns.size() > kMaxRanks)
      return StopAtLimit(table.header, kMaxRanks, "ranks");
    if (!table.stray.empty()) {
      return Fail(
          table.stray, Quoted(table.stray) + " is out of place in the table",
          "give one table, with its lines and spaces as they were logged");
    }
    for (const std::vector<std::string_view>& column : table.columns) {
      for (const std::string_view cell : column) {
        if (!stopped_) ReadAction({.text = cell});
      }
      rows_.push_back(std::exchange(row_, {}));
      file_.cells.push_back(std::exchange(cells_, {}));
    }
  }

  // Passes over the next line unless it looks like a rank's.
  bool SkipIfNoRank() {
    CsvScanner ahead = scanner_;
    CsvCell cell;
    std::string_view first =
        std::string_view(file_.text).substr(ahead.offset(), 0);
    int filled = 0, labels = 0, codes = 0, stageless = 0;
    do {
      cell = ahead.Next();
      if (cell.text.empty()) continue;
      if (filled++ == 0) first = cell.text;
      const std::optional<Label> label = ParseLabel(cell.text);
      labels += label && label->worded;
      std::string_view text = label ? label->rest : cell.text;
      if (text.starts_with('"') || text.starts_with('\''))
        text.remove_prefix(1);
      if (LooksLikeAction(text)) return false;
      codes += !label && IsCode(text);
      stageless += LacksItsStage(text);
    } while (!cell.ends_line());
    if (stageless > 1) return false;
    const std::optional<Label> lead = ParseLabel(first);
    if (!rows_.empty() &&
        (stageless > 0 || (codes > 1 && 2 * codes >= filled) ||
         (lead && lead->worded && (filled > 1 || !lead->rest.empty())))) {
      return false;
    }
    // Among labelled rows, a label alone is a rank with nothing to do.
    if (filled == 1 && labels == 1 && first_label_) return false;

    scanner_ = ahead;
    if (filled == 0) {
      cell.ending == '#' ? AllowRemark(first, "a comment")
                         : Allow(first, "a blank row");
      return true;
    }
    AllowRemark(first, "a title or header row");
    if (filled == 1 && labels == 1) {
      RefuseLoneLabel();
      lone_label_ = first;
    }
    if (labels > 1 && rows_.empty()) {
      Fail(first, "this header gives each rank a column",
           "transpose the table: a schedule has a row for each rank");
      stopped_ = true;
    } else if (!rows_.empty() && labels == 0 && file_.warnings.empty()) {
      file_.warnings.push_back(
          {.severity = Severity::kWarning,
           .message = "this row holds no action, so it is not read as a rank",
           .span = SpanOf(first),
           .remedy = "start it with # if it is a comment"});
    }
    return true;
  }

  // A label on a line of its own must head a row.
  void RefuseLoneLabel() {
    if (!lone_label_) return;
    Fail(*lone_label_, Quoted(*lone_label_) + " heads no row of actions",
         "give that rank its actions, or remove the line");
    lone_label_.reset();
  }

  void ReadRank() {
    lone_label_.reset();
    row_.clear();
    cells_.clear();
    bool first = true;
    CsvCell cell;
    do {
      cell = scanner_.Next();
      if (cell.odd_padding)
        Allow(cell.text, "a space before a quote, or an invisible character");
      if (cell.ending == '#') AllowRemark(cell.text, "a comment");
      if (cell.ending != ',' && !cell.ends_line())
        Allow(cell.text, kOtherSeparator);
      if (cell.text.empty()) {
        if (!idle_slot_) idle_slot_ = cell.text;
        continue;
      }
      if (std::exchange(first, false)) {
        if (rows_.size() == kMaxRanks)
          return StopAtLimit(cell.text, kMaxRanks, "ranks");
        TakeLabel(cell);
      }
      if (!cell.text.empty()) ReadCell(cell);
    } while (!cell.ends_line() && !stopped_);
    rows_.push_back(row_);
    file_.cells.push_back(cells_);
  }

  // Labels must agree with the order of the rows, counting from 0 or from 1.
  void TakeLabel(CsvCell& cell) {
    const int rank = static_cast<int>(rows_.size());
    const std::optional<Label> label = ParseLabel(cell.text);
    if (!label) return;
    if (rank == 0) first_label_ = label->number == 1 ? 1 : 0;
    if (!label->worded && !first_label_) return;
    AllowRemark(cell.text, "a column of rank labels");
    if (label->number != rank + first_label_.value_or(0)) {
      Fail(cell.text,
           absl::StrFormat("the label %s is on row %d of the schedule, which "
                           "is rank %d's",
                           Quoted(cell.text), rank + 1, rank),
           "give each rank one row, in order, or correct the label");
    }
    cell.text = label->rest;
  }

  // Spaces alone may stand between actions.
  void ReadCell(CsvCell cell) {
    while (!cell.broken_quote && !stopped_ &&
           cell.text.find(' ') != std::string_view::npos) {
      const size_t length = LengthOfAction(cell.text);
      const size_t next = cell.text.find_first_not_of(' ', length);
      if (length == 0 || next == length || next == std::string_view::npos)
        break;
      Allow(cell.text, kOtherSeparator);
      ReadAction({.text = cell.text.substr(0, length)});
      cell.text.remove_prefix(next);
    }
    if (!stopped_) ReadAction(cell);
  }

  void ReadAction(const CsvCell& cell) {
    if (cell.broken_quote) {
      return Fail(cell.text,
                  Quoted(cell.text) + " has a quote that does not end with it",
                  "quote the whole cell, or none of it");
    }
    Spelling spelling;
    const absl::StatusOr<Action> action = ParseAction(cell.text, &spelling);
    if (!action.ok()) {
      const bool limit = absl::IsOutOfRange(action.status());
      return Fail(cell.text, std::string(action.status().message()),
                  limit ? "look for a mistyped number" : kCellRemedy,
                  limit ? DiagnosticCode::kLimit : DiagnosticCode::kSyntax);
    }
    if (IsMessage(action->kind) && cell.text.find('@') != std::string::npos) {
      return Fail(cell.text,
                  Quoted(cell.text) +
                      " is on a skip connection, and CSV holds chains only",
                  "use the JSON form for this schedule");
    }
    if (++actions_ > kMaxActions)
      return StopAtLimit(cell.text, kMaxActions, "actions");
    if (spelling.lower_case) Allow(cell.text, "lower case");
    if (spelling.inner_space) Allow(cell.text, "a space within an action");
    if (spelling.old_backward && !old_backward_) old_backward_ = cell.text;
    row_.push_back(*action);
    cells_.push_back({static_cast<uint32_t>(SpanOf(cell.text).offset),
                      static_cast<uint32_t>(cell.text.size())});
    other_than_compute_ |= !IsCompute(action->kind);
    has_input_ |= LastKind(row_.back()) == ActionKind::kBackwardInput;
    has_weight_ |= action->kind == ActionKind::kBackwardWeight;
  }

  // Calls `visit(Action&, text)` on each action that is or holds a B spelt "B".
  template <typename Visitor>
  void ForEachPlainB(Visitor&& visit) {
    for (int rank = 0; rank < rows_.size(); ++rank) {
      for (int index = 0; index < rows_[rank].size(); ++index) {
        if (LastKind(rows_[rank][index]) != ActionKind::kBackward) continue;
        const auto [offset, length] = file_.cells[rank][index];
        const auto text = std::string_view(file_.text).substr(offset, length);
        if (text.find_first_of("Ww") == std::string_view::npos)
          visit(rows_[rank][index], text);
      }
    }
  }

  // The cell that shows a file to be in the older dialect, and how it does.
  struct Mark {
    std::string_view cell;
    std::string reason;
  };

  std::optional<Mark> FindBWithItsOwnW() {
    std::vector<std::pair<int, int>> weights;
    for (const std::vector<Action>& row : rows_) {
      for (const Action& action : row) {
        if (action.kind == ActionKind::kBackwardWeight)
          weights.emplace_back(action.stage, action.microbatch);
      }
    }
    std::ranges::sort(weights);
    std::optional<Mark> found;
    ForEachPlainB([&](const Action& action, std::string_view text) {
      const Action b =
          action.kind == ActionKind::kOverlap ? action.backward_half() : action;
      if (!found && std::ranges::binary_search(
                        weights, std::pair(b.stage, b.microbatch))) {
        found =
            Mark{text, absl::StrFormat(
                           "both %s and %s, and no I", Quoted(text),
                           Quoted(ToString(Action::W(b.stage, b.microbatch))))};
      }
    });
    return found;
  }

  // Older PyTorch wrote BW for today's B, and B for today's I.
  void ResolveDialect() {
    std::optional<Mark> mark;
    if (old_backward_) mark = Mark{*old_backward_, Quoted(*old_backward_)};
    if (!mark && has_weight_ && !has_input_) mark = FindBWithItsOwnW();
    if (!mark) return;
    Allow(mark->cell, "the older dialect, with BW for B and B for I");
    // A note, unlike a warning, is shown only if the schedule is invalid.
    file_.warnings.push_back(
        {.severity = Severity::kNote,
         .message = absl::StrFormat(
             "the file is read as PyTorch's older dialect because it has %s; "
             "messages call its B an I, and its BW a B",
             mark->reason),
         .span = SpanOf(mark->cell),
         .remedy = "in today's dialect, write B for a full backward, and I for "
                   "one that has a W"});
    ForEachPlainB([&](Action& action, std::string_view text) {
      LastKind(action) = ActionKind::kBackwardInput;
      if (!has_input_ || !file_.errors.empty()) return;
      Fail(text,
           absl::StrFormat(
               "%s is ambiguous: beside %s it is the input half of a backward, "
               "as older PyTorch wrote it, but the file also has I actions",
               Quoted(text), Quoted(mark->cell)),
           "write B for a full backward and I for the input half, and no BW");
    });
  }

  ScheduleFile& file_;
  std::vector<std::vector<Action>>& rows_;
  CsvScanner scanner_;
  // The row being read.
  std::vector<Action> row_;
  std::vector<ScheduleFile::Cell> cells_;
  int actions_ = 0;
  bool stopped_ = false;
  // The number that rank 0's label has, if it has one.
  std::optional<int> first_label_;
  std::optional<std::string_view> lone_label_;
  std::optional<std::string_view> idle_slot_, old_backward_;
  bool other_than_compute_ = false, has_input_ = false, has_weight_ = false;
};

}  // namespace

void ReadCsv(ScheduleFile& file) { CsvReader(file).Run(); }

}  // namespace pipeloom::formats
