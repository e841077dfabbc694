#include "support/strings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "support/text.h"

namespace pipeloom {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t changed = diagonal + (absl::ascii_tolower(c) != b[j - 1]);
      diagonal = std::exchange(row[j],
                               std::min({changed, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string Count(int64_t count, const char* one, const char* many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

std::string Number(double value) {
  const double size = std::abs(value);
  if (size >= 1e5 && size < 1e15) return absl::StrFormat("%.0f", value);
  return absl::StrFormat("%.6g", value);
}

std::string Percent(double share) {
  return absl::StrFormat("%.1f%%", 100 * share);
}

std::string Trend(double was, double now,
                  const std::function<std::string(double)>& text) {
  if (Number(was) == Number(now)) return text(was) + " (same)";
  std::string both = absl::StrCat(text(was), " -> ", text(now));
  if (was == 0) return both;
  return absl::StrFormat("%s (%+.1f%%)", both, 100 * (now - was) / was);
}

int Length(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuation);
}

std::string ExactNumber(double value) {
  if (!std::isfinite(value)) return "null";
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), value).ptr};
}

std::string Styled(const std::string& text, const char* style, bool color) {
  if (!color || text.empty() || *style == '\0') return text;
  return absl::StrCat("\x1b[", style, "m", text, "\x1b[0m");
}

std::string Table(const std::vector<std::vector<std::string>>& rows,
                  std::string_view align) {
  std::vector<int> widths(align.size());
  for (const auto& row : rows) {
    for (int i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], Length(row[i]));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (int i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - Length(row[i]), ' ');
      line += align[i] == 'r' ? padding + row[i] : row[i] + padding;
      line += "  ";
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string EscapeXml(const std::string& text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"},
                                    {"<", "&lt;"},
                                    {">", "&gt;"},
                                    {"\"", "&quot;"},
                                    {"'", "&#39;"}});
}

absl::StatusOr<std::string> FormatOfEnding(
    const std::string& path, const std::vector<std::string>& formats,
    const char* option) {
  // The first that fits counts.
  constexpr std::pair<const char*, const char*> kEndings[] = {
      {".txt", "text"},
      {".csv", "csv"},
      {".trace.json", "perfetto"},
      {".perfetto.json", "perfetto"},
      {".perfetto", "perfetto"},
      {".json", "json"},
      {".pb", "proto"},
      {".binpb", "proto"},
      {".proto", "proto"},
      {".dot", "dot"},
      {".gv", "dot"},
      {".svg", "svg"},
      {".html", "html"},
      {".htm", "html"},
      {".md", "markdown"},
      {".sarif", "sarif"},
      {".xml", "junit"}};
  std::vector<std::string> known;
  for (const auto& [ending, format] : kEndings) {
    if (std::ranges::count(formats, format) == 0) continue;
    if (absl::EndsWithIgnoreCase(path, ending)) return format;
    known.emplace_back(ending);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("cannot tell a format from the ending of ", Printable(path),
                   "; pass ", option, ", or use ", absl::StrJoin(known, ", ")));
}

std::optional<std::string_view> Nearest(
    std::string_view word, const std::vector<std::string_view>& names) {
  std::optional<std::string_view> found;
  size_t nearest = 1 + std::min<size_t>(word.size() / 2, 3);
  for (std::string_view name : names) {
    const size_t distance = EditDistance(word.substr(0, 64), name);
    if (distance >= nearest) continue;
    nearest = distance;
    found = name;
  }
  return found;
}

absl::Status WithPlace(std::string_view place, const absl::Status& error) {
  absl::Status placed(error.code(),
                      absl::StrCat(Printable(place), ": ", error.message()));
  error.ForEachPayload([&](absl::string_view type, const absl::Cord& payload) {
    placed.SetPayload(type, payload);
  });
  return placed;
}

}  // namespace pipeloom
