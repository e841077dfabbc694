// The timeline for a terminal. All ranks share one time axis, which is to scale
// except where a label needs more room. Actions that take no time stand in a
// stack under the end of the compute that they follow:
//
//   rank 0  0F0=========0F1========= ...........
//                       0SEND_F0->1  0SEND_F1->1
//                                    0RECV_B0<-1

#include "support/text.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "support/strings.h"
#include "viz/src/draw/formats.h"
#include "viz/src/draw/ink.h"
#include "viz/src/draw/legend.h"
#include "viz/src/draw/strings.h"

namespace pipeloom::viz {
namespace {

// One stretch of time is drawn no longer than this many short actions.
constexpr int kLongestStretch = 16;
constexpr int kTickSpacing = 8;
// Past this many, a band leaves out the ranks that are idle throughout it.
constexpr size_t kAlwaysShownRanks = 16;

struct Note {
  std::string label;
  const char* style;
};

// A compute action and the notes that follow it. Each row starts with an empty
// cell, for the notes that follow no compute.
struct Cell {
  std::string label;
  Ink ink = kDim;
  char filler = '=';
  Interval time;
  std::vector<Note> notes;
  int row = 0;
  // The columns that it covers, the gap after it included.
  int64_t left = 0;
  int64_t right = 0;

  int width() const { return std::max<int>(label.size(), 1) + 1; }
  int notes_width() const {
    size_t width = 0;
    for (const Note& note : notes)
      width = std::max(width, note.label.size() + 1);
    return static_cast<int>(width);
  }
};

struct Tick {
  double time;
  int64_t column;
};

std::vector<Cell> MakeCells(const Picture& picture, int rank, int row) {
  const Interval window = picture.window;
  std::vector<Cell> cells = {
      {.time = {window.start, window.start}, .row = row}};
  double issued = 0;
  for (int index = 0; index < picture.schedule->rows[rank].size(); ++index) {
    const ActionRef ref{rank, index};
    const Action& action = picture.action(ref);
    const bool compute = IsCompute(action.kind);
    const Interval time =
        compute ? picture.time(ref) : Interval{issued, issued};
    issued = time.end;
    const bool selected = picture.IsSelected(action);
    // A selected message may be posted long before the window.
    if (!picture.InWindow(time) &&
        (picture.is_cut || !IsMessage(action.kind) || !selected))
      continue;
    const bool suspect = picture.IsSuspect(ref);
    const Ink ink = suspect ? kFault : InkOf(action.kind);
    std::string label = (suspect ? "!" : "") + Label(*picture.schedule, action);
    if (!compute) {
      if (selected) cells.back().notes.push_back({std::move(label), ink.label});
      continue;
    }
    cells.push_back({.label = selected ? std::move(label) : "",
                     .ink = selected ? ink : kDim,
                     .filler = selected ? '=' : '~',
                     .time = {std::max(time.start, window.start),
                              std::min(time.end, window.end)},
                     .row = row});
  }
  return cells;
}

// Gives each cell its columns, and returns the column of each moment at which
// one starts or ends.
std::vector<Tick> PlaceCells(const Picture& picture,
                             std::vector<std::vector<Cell>>& rows) {
  std::vector<double> times = {picture.window.start, picture.window.end};
  std::vector<Cell*> cells;
  std::vector<int64_t> notes_end;
  int unit = 4;
  for (std::vector<Cell>& row : rows) {
    notes_end.push_back(row.front().notes_width());
    for (Cell& cell : row) {
      for (const Note& note : cell.notes) {
        if (note.label.find("->") != std::string::npos)
          unit = std::max<int>(unit, note.label.size() + 1);
      }
      if (&cell == &row.front()) continue;
      if (cell.label.find('(') == std::string::npos)
        unit = std::max(unit, cell.width());
      times.insert(times.end(), {cell.time.start, cell.time.end});
      cells.push_back(&cell);
    }
  }
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  // At each moment, the cells that end there come before those of no duration.
  std::ranges::stable_sort(cells, std::less(), [](const Cell* cell) {
    return std::pair(cell->time.end, cell->time.start == cell->time.end);
  });

  const double typical = picture.TypicalDuration();
  std::vector<Tick> ticks;
  std::vector<int64_t> row_end(rows.size());
  const auto finish = [&](Cell& cell, int64_t right) {
    cell.right = row_end[cell.row] = right;
    notes_end[cell.row] = right + cell.notes_width();
  };
  const auto least_right = [&](const Cell& cell) {
    return std::max(cell.left + cell.width(), notes_end[cell.row]);
  };
  double x = 0;
  size_t next = 0;
  for (const double time : times) {
    if (!ticks.empty()) {
      x += unit * std::min<double>((time - ticks.back().time) / typical,
                                   kLongestStretch);
    }
    const size_t first = next;
    for (; next < cells.size() && cells[next]->time.end == time &&
           cells[next]->time.start < time;
         ++next) {
      Cell& cell = *cells[next];
      cell.left = std::ranges::lower_bound(ticks, cell.time.start, std::less(),
                                           &Tick::time)
                      ->column;
      x = std::max<double>(x, least_right(cell));
    }
    const int64_t column = std::llround(x);
    for (size_t i = first; i < next; ++i) finish(*cells[i], column);
    for (; next < cells.size() && cells[next]->time.end == time; ++next) {
      Cell& cell = *cells[next];
      cell.left = std::max(column, row_end[cell.row]);
      finish(cell, least_right(cell));
      x = std::max<double>(x, cell.right);
    }
    ticks.push_back({time, std::llround(x)});
  }
  return ticks;
}

// Returns the columns at which the timeline wraps, from 0 to past its end. No
// label is cut: one that starts in a band is written there whole.
std::vector<int64_t> ChooseBands(const std::vector<std::vector<Cell>>& rows,
                                 const std::vector<Tick>& ticks, int room) {
  std::vector<std::pair<int64_t, int>> labels;
  int64_t total = ticks.back().column;
  for (const std::vector<Cell>& row : rows) {
    for (const Cell& cell : row) {
      labels.emplace_back(cell.left, cell.width() - 1);
      if (cell.notes.empty()) continue;
      labels.emplace_back(cell.right, cell.notes_width() - 1);
      total = std::max(total, cell.right + 1);
    }
  }
  std::ranges::sort(labels);
  std::vector<int64_t> edges = {0};
  do {
    const int64_t left = edges.back();
    int64_t right = left + room;
    for (auto label = std::ranges::lower_bound(labels, std::pair(left + 1, 0));
         label != labels.end() && label->first < right; ++label) {
      if (label->first + label->second > left + room) right = label->first;
    }
    const auto past =
        std::ranges::upper_bound(ticks, right, std::less(), &Tick::column);
    if (right < total && past != ticks.begin() &&
        (past - 1)->column > left + room / 2) {
      right = (past - 1)->column;
    }
    edges.push_back(right);
  } while (edges.back() < total);
  return edges;
}

// The rows to draw in each band.
std::vector<std::vector<int>> RowsOfBands(
    const std::vector<std::vector<Cell>>& rows,
    const std::vector<int64_t>& edges) {
  std::vector<std::vector<int>> bands(edges.size() - 1);
  for (int row = 0; row < rows.size(); ++row) {
    size_t band = 0;
    const auto show = [&](int64_t left, int64_t right) {
      const size_t first =
          std::ranges::upper_bound(edges, left) - edges.begin() - 1;
      for (band = std::max(band, first);
           band < bands.size() && edges[band] < right; ++band)
        bands[band].push_back(row);
    };
    if (rows.size() <= kAlwaysShownRanks) show(0, edges.back());
    for (const Cell& cell : rows[row])
      show(cell.left, cell.right + (cell.notes.empty() ? 0 : 1));
  }
  return bands;
}

// One line of a band, written from left to right.
class Line {
 public:
  Line(std::string gutter, int64_t left, bool color)
      : text_(std::move(gutter)), column_(left), color_(color) {}

  void Put(int64_t column, const std::string& text, const char* style) {
    if (text.empty()) return;
    text_.append(std::max<int64_t>(column - column_, 0), ' ');
    text_ += Styled(text, style, color_);
    column_ = std::max(column, column_) + static_cast<int64_t>(text.size());
  }
  // Fills what is still free of the columns from `left` up to `right`.
  void Fill(int64_t left, int64_t right, char filler, const char* style) {
    left = std::max(left, column_);
    if (left < right) Put(left, std::string(right - left, filler), style);
  }
  void AppendTo(std::string& out) const {
    out.append(text_, 0, text_.find_last_not_of(' ') + 1);
    out += '\n';
  }

 private:
  std::string text_;
  int64_t column_;
  bool color_;
};

struct Band {
  int64_t left, right;
  int gutter, room;
  bool color;

  Line NewLine(std::string heading) const {
    heading.resize(gutter, ' ');
    return {std::move(heading), left, color};
  }
};

void DrawRuler(const std::vector<Tick>& ticks, const Band& band,
               std::string& out) {
  Line line = band.NewLine("time");
  int64_t free = band.left;
  for (auto tick = std::ranges::lower_bound(ticks, band.left, std::less(),
                                            &Tick::column);
       tick != ticks.end() && tick->column <= band.right; ++tick) {
    if (tick->column < free) continue;
    const std::string label = Number(tick->time);
    const int size = static_cast<int>(label.size());
    if (tick->column + size > band.left + band.room) continue;
    line.Put(tick->column, label, kDim.label);
    free = tick->column + std::max(size + 2, kTickSpacing);
  }
  line.AppendTo(out);
}

void DrawRow(int rank, const std::vector<Cell>& cells, const Tick& last,
             const Band& band, std::string& out) {
  Line line = band.NewLine(absl::StrCat("rank ", rank));
  std::vector<Line> notes;
  // From the last cell that ends before the band: idle time may follow it.
  auto cell =
      std::ranges::lower_bound(cells, band.left, std::less(), &Cell::right);
  if (cell != cells.begin()) --cell;
  for (; cell != cells.end() && cell->left < band.right; ++cell) {
    if (cell->left >= band.left)
      line.Put(cell->left, cell->label, cell->ink.label);
    line.Fill(cell->left, std::min(cell->right - 1, band.right), cell->filler,
              cell->ink.filler);
    const Tick next = cell + 1 == cells.end()
                          ? last
                          : Tick{(cell + 1)->time.start, (cell + 1)->left};
    if (next.time > cell->time.end && next.column > cell->right) {
      const int64_t end = std::max(next.column - 1, cell->right + 1);
      line.Fill(cell->right, std::min(end, band.right), '.', kDim.filler);
    }
    if (cell->right < band.left || cell->right >= band.right) continue;
    for (size_t i = 0; i < cell->notes.size(); ++i) {
      if (i == notes.size()) notes.push_back(band.NewLine(""));
      notes[i].Put(cell->right, cell->notes[i].label, cell->notes[i].style);
    }
  }
  line.AppendTo(out);
  for (const Line& note : notes) note.AppendTo(out);
}

// Its lines break between entries.
std::vector<std::string> Legend(const Picture& picture, int width) {
  std::set<ActionKind> used;
  for (const auto& row : picture.schedule->rows) {
    for (const Action& action : row) {
      used.insert(action.kind);
      ForEachPart(action, [&](const Action& part) { used.insert(part.kind); });
    }
  }
  std::vector<std::string> lines = {"cells: stage, kind, microbatch"};
  const auto add = [&](const std::string& entry) {
    if (lines.back().size() + 3 + entry.size() > width) {
      lines.push_back(entry);
    } else {
      lines.back() += "   " + entry;
    }
  };
  for (const ActionKind kind : used) {
    if (IsCompute(kind)) add(Meaning(kind));
  }
  add(picture.ranks.size() > kAlwaysShownRanks
          ? ". idle, as is a rank not shown"
          : ". idle");
  if (HasMessages(*picture.schedule)) add("-> to rank   <- from rank");
  if (!picture.microbatches.all()) add("~ other microbatches");
  if (!picture.suspects.empty()) add("! at fault");
  return lines;
}

}  // namespace

std::string DrawText(const Picture& picture, const TextStyle& style) {
  const int width = std::max(style.width, kLeastWidth);
  std::string out;
  const auto paragraph = [&](const std::string& text, const char* ink) {
    for (const std::string& line : Wrap(text, width))
      absl::StrAppend(&out, Styled(line, ink, style.color), "\n");
  };
  const Schedule& schedule = *picture.schedule;
  paragraph(
      absl::StrCat(Printable(schedule.name), schedule.name.empty() ? "" : "  ",
                   DescribeShape(schedule)),
      "1");

  std::vector<std::vector<Cell>> rows;
  rows.reserve(picture.ranks.size());
  for (const int rank : picture.ranks)
    rows.push_back(MakeCells(picture, rank, static_cast<int>(rows.size())));
  const std::vector<Tick> ticks = PlaceCells(picture, rows);
  const int gutter = Length(absl::StrCat("rank ", picture.ranks.back(), "  "));
  const std::vector<int64_t> edges = ChooseBands(rows, ticks, width - gutter);
  const std::vector<std::vector<int>> bands = RowsOfBands(rows, edges);
  for (size_t i = 0; i < bands.size(); ++i) {
    const Band band{edges[i], edges[i + 1], gutter, width - gutter,
                    style.color};
    out += '\n';
    DrawRuler(ticks, band, out);
    for (const int row : bands[i])
      DrawRow(picture.ranks[row], rows[row], ticks.back(), band, out);
  }

  out += '\n';
  for (const std::string& line : Legend(picture, width))
    paragraph(line, kDim.label);
  std::string figures = DescribeFigures(picture);
  if (picture.predicted && picture.ranks.size() > 1) {
    const char* separator = " (by rank: ";
    for (const int rank : picture.ranks) {
      absl::StrAppend(
          &figures,
          std::exchange(separator, picture.timeline.has_units ? ", " : " "),
          picture.PeakText(rank));
    }
    figures += ")";
  }
  paragraph(figures, "1");
  if (!picture.faults.empty()) out += '\n';
  for (const std::string& line : DescribeFaults(picture)) paragraph(line, "31");
  return out;
}

}  // namespace pipeloom::viz
