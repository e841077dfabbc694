#include "viz/src/draw/strings.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::viz {

std::string XmlText(std::string_view text) {
  return EscapeXml(Printable(text));
}

std::string DotText(std::string_view text) {
  // Graphviz expands entities in plain labels too.
  return absl::StrReplaceAll(Printable(text),
                             {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}});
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

}  // namespace pipeloom::viz
