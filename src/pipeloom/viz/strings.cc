#include "pipeloom/viz/strings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "pipeloom/ir/text.h"

namespace pipeloom::viz {
namespace {

bool IsContinuation(char byte) { return (byte & 0xc0) == 0x80; }

}  // namespace

std::string XmlText(std::string_view text) {
  return absl::StrReplaceAll(Printable(text), {{"&", "&amp;"},
                                               {"<", "&lt;"},
                                               {">", "&gt;"},
                                               {"\"", "&quot;"},
                                               {"'", "&#39;"}});
}

std::string DotText(std::string_view text) {
  // Graphviz expands entities in plain labels too.
  return absl::StrReplaceAll(Printable(text),
                             {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}});
}

std::string ExactNumber(double value) {
  if (!std::isfinite(value)) return "null";
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), value).ptr};
}

std::string ExactNumbers(const std::vector<double>& values) {
  std::string out = "[";
  for (const double value : values)
    absl::StrAppend(&out, out.size() > 1 ? ", " : "", ExactNumber(value));
  return out + "]";
}

std::string Number(double value) {
  const double size = std::abs(value);
  if (size >= 1e5 && size < 1e15) return absl::StrFormat("%.0f", value);
  return absl::StrFormat("%.6g", value);
}

std::string Percent(double share) {
  return absl::StrFormat("%.1f%%", 100 * share);
}

std::string Count(int64_t count, const char* one, const char* many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

int Length(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuation);
}

std::vector<std::string> Wrap(std::string_view text, int width) {
  std::vector<std::string> lines;
  while (true) {
    size_t end = 0;
    for (int taken = 0; taken < std::max(width, 1) && end < text.size();
         ++taken) {
      ++end;
      while (end < text.size() && IsContinuation(text[end])) ++end;
    }
    if (end == text.size()) break;
    const size_t space = text.rfind(' ', end);
    const bool at_space = space != std::string_view::npos && space > 0;
    lines.emplace_back(text.substr(0, at_space ? space : end));
    text.remove_prefix(at_space ? space + 1 : end);
  }
  lines.emplace_back(text);
  return lines;
}

std::string Styled(const std::string& text, const char* style, bool color) {
  if (!color || text.empty() || *style == '\0') return text;
  return absl::StrCat("\x1b[", style, "m", text, "\x1b[0m");
}

}  // namespace pipeloom::viz
