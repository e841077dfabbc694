#include "ir/src/formats/step_table.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"

namespace pipeloom::formats {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string_view TakeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(
      std::min(text.find_first_not_of("\r\n", line.size()), text.size()));
  return line;
}

std::vector<std::string_view> WordsOf(std::string_view line) {
  std::vector<std::string_view> words;
  for (size_t at = line.find_first_not_of(" \t"); at != kNowhere;
       at = line.find_first_not_of(" \t", at + words.back().size())) {
    words.push_back(line.substr(at, line.find_first_of(" \t", at) - at));
  }
  return words;
}

// Where each rank's column starts, from the first's. Empty for another line.
std::vector<ptrdiff_t> ColumnsOf(std::string_view header) {
  const std::vector<std::string_view> words = WordsOf(header);
  std::vector<ptrdiff_t> columns;
  for (size_t at = 0; at < words.size(); at += 2) {
    if (words[at] != "Rank" || at + 1 == words.size() ||
        words[at + 1] != absl::StrCat(at / 2)) {
      return {};
    }
    columns.push_back(words[at].data() - header.data());
  }
  return columns;
}

struct StepLine {
  int number;
  std::string_view label;
  std::string_view cells;
};

std::optional<StepLine> AsStep(std::string_view line) {
  constexpr std::string_view kWord = "Step ";
  const size_t start = line.find(kWord);
  if (start == kNowhere) return std::nullopt;
  line.remove_prefix(start);
  int number = 0;
  const auto [end, error] = std::from_chars(line.data() + kWord.size(),
                                            line.data() + line.size(), number);
  const size_t colon = end - line.data();
  if (error != std::errc() || line.substr(colon, 1) != ":") return std::nullopt;
  const std::string_view cells = line.substr(std::min(colon + 2, line.size()));
  return StepLine{number, line.substr(0, colon),
                  cells.substr(0, cells.find("<-- ERROR HERE"))};
}

StepTable ReadSteps(std::string_view header,
                    const std::vector<ptrdiff_t>& starts,
                    std::string_view text) {
  StepTable table = {header};
  table.columns.resize(starts.size());
  for (int next = 0; !text.empty() && table.stray.empty();) {
    const std::optional<StepLine> step = AsStep(TakeLine(text));
    if (!step) continue;
    if (step->number != next++) table.stray = step->label;
    const std::vector<std::string_view> cells = WordsOf(step->cells);
    for (size_t index = 0; index < cells.size(); ++index) {
      const ptrdiff_t start = cells[index].data() - step->cells.data();
      const auto column = cells.size() == starts.size()
                              ? starts.begin() + static_cast<ptrdiff_t>(index)
                              : std::ranges::lower_bound(starts, start);
      if (cells.size() == starts.size() ||
          (column != starts.end() && *column == start)) {
        table.columns[column - starts.begin()].push_back(cells[index]);
      } else if (table.stray.empty()) {
        table.stray = cells[index];
      }
    }
  }
  return table;
}

}  // namespace

std::optional<StepTable> FindStepTable(std::string_view text) {
  for (size_t at = text.find("Rank 0"); at != kNowhere;
       at = text.find("Rank 0")) {
    text.remove_prefix(at);
    const std::string_view header = TakeLine(text);
    std::string_view below = text;
    const std::optional<StepLine> first = AsStep(TakeLine(below));
    if (!first) continue;
    if (const std::vector<ptrdiff_t> starts = ColumnsOf(header);
        !starts.empty())
      return ReadSteps(header, starts, text);
  }
  return std::nullopt;
}

}  // namespace pipeloom::formats
