// What stands in for a timeline that is too large for a screen.

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/formats.h"
#include "viz/src/draw/ink.h"
#include "viz/src/draw/legend.h"
#include "viz/src/draw/strings.h"

namespace pipeloom::viz {
namespace {

using TextLines = std::vector<std::string>;

constexpr int kRulerSpacing = 12;

// The last line of a screen is the prompt's.
int LinesFree(const TextStyle& style) { return std::max(style.height, 12) - 1; }

bool FitsScreen(const std::string& text, const TextStyle& style) {
  return std::ranges::count(text, '\n') <= LinesFree(style);
}

void AddParagraph(const std::string& text, const char* ink,
                  const TextStyle& style, TextLines& lines, int most = 3) {
  for (const std::string& line :
       Wrap(text, std::max(style.width, kLeastWidth))) {
    if (most-- > 0) lines.push_back(Styled(line, ink, style.color));
  }
}

TextLines Heading(const Picture& picture, const TextStyle& style) {
  const Schedule& schedule = *picture.schedule;
  TextLines lines;
  AddParagraph(
      absl::StrCat(Printable(schedule.name), schedule.name.empty() ? "" : "  ",
                   DescribeShape(schedule)),
      "1", style, lines, 2);
  return lines;
}

std::string JoinLines(const TextLines& lines) {
  std::string text;
  for (const std::string& line : lines) absl::StrAppend(&text, line, "\n");
  return text;
}

// Flags that it has seen to give a timeline that fits.
std::string FindFittingView(Picture picture, const TextStyle& style) {
  const int room = std::max(LinesFree(style) / 2 - 4, 1);
  const std::vector<int> ranks = picture.ranks;
  const double unit = picture.TypicalDuration();
  const double digit = std::pow(10, std::floor(std::log10(unit)));
  // Where there is a fault, that is what to look at.
  if (!picture.suspects.empty() &&
      picture.InWindow(picture.time(picture.suspects.front()))) {
    const ActionRef fault = picture.suspects.front();
    picture.window.start = std::max(
        picture.window.start,
        std::floor((picture.IssueTime(fault) - 2 * unit) / digit) * digit);
  }
  const double start = picture.window.start;
  picture.is_cut = true;
  for (size_t count = std::min<size_t>(ranks.size(), 2 * room + 2); count > 0;
       count = count > room ? room : count / 2) {
    picture.ranks.assign(ranks.begin(), ranks.begin() + count);
    // Fewer ranks are better than a window in which nothing happens.
    for (const int units : {64, 32, 16, 12, 8, 4}) {
      if (units < 8 && count > 2) break;
      picture.window.end =
          std::min(std::floor(start / digit + units * unit / digit) * digit,
                   picture.timeline.step);
      if (!FitsScreen(DrawText(picture, style), style)) continue;
      return absl::StrCat(
          "--time ", Number(start), "-", Number(picture.window.end),
          count == ranks.size()
              ? ""
              : absl::StrCat(" --ranks ", ranks[0], "-", ranks[count - 1]));
    }
  }
  return "--time A-B";
}

// A character for each column of time, over the ranks [first, last).
std::string Strip(const Picture& picture, const int* first, const int* last,
                  int columns, bool color) {
  const auto [start, end] = picture.window;
  const double slice = end > start ? (end - start) / columns : 1;
  // For each column, the time of each kind of compute.
  std::vector<std::array<double, 4>> busy(columns);
  std::vector<bool> faulty(columns);
  const auto column_of = [&](double time) {
    return static_cast<int>(
        std::clamp<double>((time - start) / slice, 0, columns - 1));
  };
  for (const int* rank = first; rank != last; ++rank) {
    for (int index = 0; index < picture.schedule->rows[*rank].size(); ++index) {
      const Action& action = picture.action({*rank, index});
      if (!IsCompute(action.kind) || !picture.IsSelected(action)) continue;
      ForEachPart(action, [&](const Action& part) {
        const Interval time = TimeOfPart(
            action, part, picture.time({*rank, index}), picture.costs);
        for (int column = column_of(time.start); column <= column_of(time.end);
             ++column) {
          busy[column][static_cast<int>(part.kind)] +=
              std::max(0.0, std::min(time.end, start + (column + 1) * slice) -
                                std::max(time.start, start + column * slice));
        }
      });
    }
  }
  for (const ActionRef ref : picture.suspects) {
    if (std::find(first, last, ref.rank) != last)
      faulty[column_of(picture.IssueTime(ref))] = true;
  }
  std::string text;
  for (int column = 0; column < columns; ++column) {
    const auto& times = busy[column];
    const double share = (times[0] + times[1] + times[2] + times[3]) / slice /
                         static_cast<double>(last - first);
    const auto most = std::ranges::max_element(times);
    const auto kind = static_cast<ActionKind>(most - times.begin());
    char letter = ToString(kind)[0];
    const char* ink = InkOf(kind).label;
    if (share < 0.95) letter = absl::ascii_tolower(letter);
    if (*most < 0.6 * (times[0] + times[1] + times[2] + times[3])) {
      letter = share < 0.95 ? '-' : '=';
      ink = InkOf(ActionKind::kOverlap).label;
    }
    if (share < 0.05) letter = '.';
    if (share < 0.5) ink = kDim.label;
    text += faulty[column] ? Styled("!", kFault.label, color)
                           : Styled(std::string(1, letter), ink, color);
  }
  return text;
}

std::string DrawOverview(const Picture& picture, const TextStyle& style) {
  TextLines lines = Heading(picture, style), foot = {""};
  AddParagraph(DescribeFigures(picture), "1", style, foot, 2);
  if (!picture.faults.empty())
    AddParagraph(picture.faults.front(), "31", style, foot, 2);
  AddParagraph(
      absl::StrCat("This is an overview. For the actions, add ",
                   FindFittingView(picture, style),
                   "; for one microbatch, --follow 0; for all, | less -S"),
      "", style, foot);
  // On a tiny screen the legend goes first, and then the foot's other lines.
  TextLines legend;
  AddParagraph(
      "F, I, W, B: mostly that   =: a mixture   lower case, -: partly idle   "
      ".: idle",
      kDim.label, style, legend, 2);
  foot.insert(foot.begin() + 1, legend.begin(), legend.end());
  while (lines.size() + foot.size() + 3 > LinesFree(style))
    foot.erase(foot.begin());
  const std::vector<int>& ranks = picture.ranks;
  const int count = static_cast<int>(ranks.size());
  const int room =
      std::max<int>(LinesFree(style) - lines.size() - foot.size() - 2, 1);
  const int each = (count + room - 1) / room;
  const auto label = [&](int first, int last) {
    return first == last
               ? absl::StrCat("rank ", ranks[first])
               : absl::StrCat("ranks ", ranks[first], "-", ranks[last]);
  };
  const int gutter = Length(label(std::max(count - each, 0), count - 1)) + 2;
  const int columns = std::max(style.width, kLeastWidth) - gutter;
  const auto [start, end] = picture.window;
  std::string ruler = "time";
  for (int column = 0; column + kRulerSpacing <= columns;
       column += kRulerSpacing) {
    const double digit =
        std::pow(10, std::floor(std::log10((end - start) / columns)));
    ruler.resize(gutter + column, ' ');
    ruler += Number(
        std::round((start + (end - start) * column / columns) / digit) * digit);
  }
  lines.insert(lines.end(), {"", Styled(ruler, kDim.label, style.color)});
  for (int first = 0; first < count; first += each) {
    const int last = std::min(first + each, count);
    std::string line = label(first, last - 1);
    line.resize(gutter, ' ');
    lines.push_back(line + Strip(picture, ranks.data() + first,
                                 ranks.data() + last, columns, style.color));
  }
  return JoinLines(lines) + JoinLines(foot);
}

}  // namespace

std::string DrawJourney(const Picture& picture, const TextStyle& style) {
  const int microbatch = picture.microbatches.ranges.front().first;
  // For each stage: its rank, and when its F, its I or B, and its W start.
  std::map<int, std::vector<std::string>> stages;
  bool splits = false;
  for (const int rank : picture.ranks) {
    for (int index = 0; index < picture.schedule->rows[rank].size(); ++index) {
      const Action& action = picture.action({rank, index});
      ForEachPart(action, [&](const Action& part) {
        if (!IsCompute(part.kind) || part.microbatch != microbatch) return;
        const bool whole = part.kind == ActionKind::kBackward;
        splits |= part.kind == ActionKind::kBackwardWeight;
        std::vector<std::string>& row = stages[part.stage];
        if (row.empty())
          row = {absl::StrCat(part.stage), absl::StrCat(rank), "-", "-", "-"};
        row[whole ? 3 : 2 + static_cast<int>(part.kind)] = Number(
            TimeOfPart(action, part, picture.time({rank, index}), picture.costs)
                .start);
      });
    }
  }
  std::vector<std::vector<std::string>> rows = {
      {"stage", "rank", "F", splits ? "I or B" : "B", "W"}};
  for (auto& [stage, row] : stages) rows.push_back(std::move(row));
  for (std::vector<std::string>& row : rows) row.resize(splits ? 5 : 4);
  const TextLines table =
      absl::StrSplit(Table(rows, "rrrrr"), '\n', absl::SkipEmpty());

  TextLines lines = Heading(picture, style);
  AddParagraph(
      absl::StrCat("microbatch ", microbatch, " is in flight from ",
                   Number(picture.window.start), " to ",
                   Number(picture.window.end), "; its actions start at:"),
      "", style, lines);
  if (!picture.faults.empty())
    AddParagraph(picture.faults.front(), "31", style, lines, 2);
  lines.emplace_back();
  // On a screen, the list goes on in further columns.
  const int count = static_cast<int>(table.size()) - 1;
  const int room = style.height > 0
                       ? std::max<int>(LinesFree(style) - lines.size() - 2, 1)
                       : std::max(count, 1);
  const int columns =
      std::clamp((count + room - 1) / room, 1,
                 std::max((style.width + 4) / (Length(table[0]) + 4), 1));
  const int height = std::min(room, (count + columns - 1) / columns);
  for (int row = 0; row <= height; ++row) {
    std::string& line = lines.emplace_back();
    for (int column = 0; column < columns; ++column) {
      const int at = row == 0 ? 0 : (column * height) + row;
      if (at <= count)
        absl::StrAppend(&line, column > 0 ? "    " : "", table[at]);
    }
  }
  if (count > columns * height) {
    lines.push_back(absl::StrCat("and ", count - (columns * height),
                                 " more; | less shows all"));
  }
  return JoinLines(lines);
}

std::string DrawScreen(const Picture& picture, const TextStyle& style) {
  int64_t shown = 0;
  for (const int rank : picture.ranks) {
    for (int index = 0; index < picture.schedule->rows[rank].size(); ++index) {
      shown += IsCompute(picture.action({rank, index}).kind) &&
               picture.InWindow(picture.time({rank, index}));
    }
  }
  // Each takes two columns at least.
  if (2 * shown <= int64_t{std::max(style.width, kLeastWidth)} * style.height) {
    std::string whole = DrawText(picture, style);
    if (FitsScreen(whole, style)) return whole;
  }
  const auto& ranges = picture.microbatches.ranges;
  if (!picture.is_cut && ranges.size() == 1 &&
      ranges[0].first == ranges[0].second)
    return DrawJourney(picture, style);
  return DrawOverview(picture, style);
}

}  // namespace pipeloom::viz
