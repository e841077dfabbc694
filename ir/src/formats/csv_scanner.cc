#include "ir/src/formats/csv_scanner.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>

namespace pipeloom::formats {
namespace {

constexpr std::array<bool, 256> kSpecial = [] {
  std::array<bool, 256> special{};
  for (unsigned char c : std::string_view(",;\t|\r\n#()")) special[c] = true;
  return special;
}();

// Python strips the first three. The others are invisible leftovers: a
// zero-width space, a byte order mark, and DOS's end of file.
constexpr std::string_view kPadding[] = {
    " ", "\xC2\xA0", "\xE2\x80\xAF", "\xE2\x80\x8B", "\xEF\xBB\xBF", "\x1A"};
constexpr int kStrippedByPython = 3;

bool MayBePadding(char c) { return c <= ' ' || c > '~'; }

void Trim(CsvCell& cell) {
  std::string_view& text = cell.text;
  bool trimmed = true;
  while (trimmed && !text.empty() &&
         (MayBePadding(text.front()) || MayBePadding(text.back()))) {
    trimmed = false;
    for (int i = 0; i < std::size(kPadding); ++i) {
      const size_t before = text.size();
      if (text.starts_with(kPadding[i])) text.remove_prefix(kPadding[i].size());
      if (text.ends_with(kPadding[i])) text.remove_suffix(kPadding[i].size());
      if (text.size() == before) continue;
      trimmed = true;
      cell.odd_padding |= i >= kStrippedByPython;
    }
  }
}

bool IsLineEnd(char c) { return c == '\n' || c == '\r'; }

}  // namespace

CsvCell CsvScanner::Next() {
  CsvCell cell;
  const size_t start = at_;
  while (!done() && text_[at_] == ' ') ++at_;
  if (!done() && text_[at_] == '"') {
    cell.odd_padding = at_ != start;
    ScanQuoted(cell);
  } else {
    ScanBare(start);
    cell.text = text_.substr(start, at_ - start);
  }
  Trim(cell);
  cell.ending = TakeEnding();
  return cell;
}

// In "0F0,#0F1,0F2" the '#' may be meant for one cell, and a spreadsheet's
// "#REF!" has replaced one. Neither may silently swallow the rest of the row.
bool CsvScanner::AtComment(size_t cell_start) const {
  const std::string_view rest = text_.substr(at_ + 1);
  for (std::string_view error :
       {"REF!", "N/A", "NAME?", "VALUE!", "DIV/0!", "NUM!", "NULL!"}) {
    if (rest.starts_with(error)) return false;
  }
  if (at_ == 0 || IsLineEnd(text_[at_ - 1])) return true;
  const bool space_before = text_[at_ - 1] == ' ' || text_[at_ - 1] == '\t';
  const bool space_after = rest.empty() || rest[0] == ' ' || IsLineEnd(rest[0]);
  return space_before || (at_ == cell_start && space_after);
}

void CsvScanner::ScanQuoted(CsvCell& cell) {
  const size_t open = at_;
  size_t close = text_.find('"', open + 1);
  while (close != std::string_view::npos && text_.substr(close + 1, 1) == "\"")
    close = text_.find('"', close + 2);
  if (close != std::string_view::npos) {
    at_ = close + 1;
    ScanBare(at_);
    CsvCell rest{.text = text_.substr(close + 1, at_ - close - 1)};
    Trim(rest);
    cell.text = text_.substr(open + 1, close - open - 1);
    if (rest.text.empty()) return;
  }
  // Takes the quote as a plain character, so that the rows below it survive.
  cell.broken_quote = true;
  at_ = open;
  ScanBare(open);
  cell.text = text_.substr(open, at_ - open);
}

void CsvScanner::ScanBare(size_t cell_start) {
  bool in_pair = false;
  for (; !done(); ++at_) {
    const char c = text_[at_];
    if (!kSpecial[static_cast<unsigned char>(c)]) continue;
    if (c == '(' || c == ')') {
      in_pair = c == '(';
    } else if (c == '#' ? AtComment(cell_start) : c != ';' || !in_pair) {
      return;
    }
  }
}

char CsvScanner::TakeEnding() {
  if (done()) return '\n';
  const char ending = text_[at_];
  if (ending != '#' && !IsLineEnd(ending)) return text_[at_++];
  while (!done() && !IsLineEnd(text_[at_])) ++at_;
  at_ = std::min(at_ + (text_.substr(at_, 2) == "\r\n" ? 2 : 1), text_.size());
  return ending == '#' ? '#' : '\n';
}

}  // namespace pipeloom::formats
