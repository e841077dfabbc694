#include "ir/src/validate/locate.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::validation {
namespace {

// About how much of a row an excerpt shows on either side of its place.
constexpr size_t kContextBytes = 32;
constexpr size_t kPlaceBytes = 48;

std::string Shown(std::string_view text) {
  std::string spaced(text);
  std::ranges::replace(spaced, '\t', ' ');
  return Printable(spaced);
}

void SetExcerpt(const std::string& before, const std::string& place,
                const std::string& after, Location& location) {
  location.excerpt = before + place + after;
  location.indent = Length(before);
  location.width = std::max(Length(place), 1);
}

// Shows whole cells only, and stays within the line.
void ExcerptFromText(std::string_view text, TextSpan span, Location& location) {
  constexpr std::string_view kLineEnds = "\r\n", kSeparators = ",;\t|";
  constexpr size_t kAbsent = std::string_view::npos;
  span.offset = std::min(span.offset, text.size());
  std::string_view place =
      text.substr(span.offset, std::min(span.length, kPlaceBytes));
  place = place.substr(0, place.find_first_of(kLineEnds));

  const size_t from = span.offset - std::min(span.offset, kContextBytes);
  std::string_view before = text.substr(from, span.offset - from);
  const size_t line_start = before.find_last_of(kLineEnds);
  const bool cut_before = line_start == kAbsent && from > 0 &&
                          kLineEnds.find(text[from - 1]) == kAbsent;
  // Where nothing is found, kAbsent + 1 is 0.
  before.remove_prefix(
      (cut_before ? before.find_first_of(kSeparators) : line_start) + 1);

  std::string_view after =
      text.substr(span.offset + place.size(), kContextBytes + 1);
  after = after.substr(0, after.find_first_of(kLineEnds));
  const bool cut_after = after.size() > kContextBytes;
  if (cut_after) after = after.substr(0, after.find_last_of(kSeparators));
  SetExcerpt((cut_before ? "... " : "") + Shown(before), Shown(place),
             Shown(after) + (cut_after ? " ..." : ""), location);
}

void ExcerptFromRow(const std::vector<Action>& row, int index,
                    Location& location) {
  const int first = std::max(index - 3, 0);
  const int end = std::min<int>(index + 4, row.size());
  std::string before = first > 0 ? "... " : "", after;
  for (int i = first; i < index; ++i) before += ToString(row[i]) + ",";
  for (int i = index + 1; i < end; ++i) after += "," + ToString(row[i]);
  SetExcerpt(before, location.action, after + (end < row.size() ? " ..." : ""),
             location);
}

class Locator {
 public:
  Locator(const Schedule& schedule, const ScheduleFile* file)
      : schedule_(schedule), file_(file) {}

  // `location` must stay in place until Finish().
  void Add(ActionRef at, std::optional<TextSpan> span, Location& location) {
    if (at.rank < 0 || at.rank >= schedule_.num_ranks()) at = {};
    location.ref = at;
    if (at.index != kNone) location.action = ToString(schedule_.at(at));
    if (!span && file_ != nullptr) span = file_->SpanOf(at);
    if (span) {
      ExcerptFromText(file_->text, *span, location);
      pending_.emplace_back(std::min(span->offset, file_->text.size()),
                            &location);
    }
    // JSON has an action on each line, which shows no neighbours.
    if (at.index != kNone && (!span || file_->format != ScheduleFormat::kCsv))
      ExcerptFromRow(schedule_.rows[at.rank], at.index, location);
  }

  void Finish() {
    std::ranges::sort(pending_, {}, &std::pair<size_t, Location*>::first);
    size_t reached = 0;
    TextPosition position;
    for (const auto& [offset, location] : pending_) {
      const TextPosition step = PositionOf(
          std::string_view(file_->text).substr(reached), offset - reached);
      position.column = step.column + (step.line > 1 ? 0 : position.column - 1);
      position.line += step.line - 1;
      reached = offset;
      location->line = position.line;
      location->column = position.column;
    }
  }

 private:
  const Schedule& schedule_;
  const ScheduleFile* file_;
  std::vector<std::pair<size_t, Location*>> pending_;
};

}  // namespace

std::vector<LocatedDiagnostic> Locate(std::vector<Diagnostic> diagnostics,
                                      const Schedule& schedule,
                                      const ScheduleFile* file) {
  std::vector<LocatedDiagnostic> findings(diagnostics.size());
  Locator locator(schedule, file);
  for (int i = 0; i < findings.size(); ++i) {
    LocatedDiagnostic& finding = findings[i];
    const Diagnostic& diagnostic = finding.diagnostic =
        std::move(diagnostics[i]);
    locator.Add(diagnostic.at, diagnostic.span, finding.location);
    finding.notes.resize(diagnostic.notes.size());
    for (int j = 0; j < finding.notes.size(); ++j)
      locator.Add(diagnostic.notes[j].at, std::nullopt, finding.notes[j]);
    finding.cycle.resize(diagnostic.cycle.size());
    for (int j = 0; j < finding.cycle.size(); ++j)
      locator.Add(diagnostic.cycle[j], std::nullopt, finding.cycle[j]);
  }
  locator.Finish();
  return findings;
}

}  // namespace pipeloom::validation
