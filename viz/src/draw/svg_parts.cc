#include "viz/src/draw/svg_parts.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/strings.h"
#include "viz/src/draw/strings.h"

namespace pipeloom::viz {
namespace {

// The picture brings its own background, so it reads on any page; it turns dark
// where the viewer prefers that.
constexpr char kStyle[] =
    "<style>\n"
    ".pipeloom .page{fill:#fff}.pipeloom .idle{fill:#eef0f3}"
    ".pipeloom .ink{fill:#1f2328}.pipeloom .soft{fill:#59636e}"
    ".pipeloom .grid{stroke:#d1d9e0}"
    ".pipeloom .memory{fill:#c5cdd8;stroke:#6b7685}"
    ".pipeloom .arrow{stroke:#424a53}.pipeloom .head{fill:#424a53}"
    ".pipeloom .wait{stroke:#c4151c}.pipeloom .fault{fill:#c4151c}\n"
    "@media (prefers-color-scheme:dark){"
    ".pipeloom .page{fill:#0d1117}.pipeloom .idle{fill:#1c222b}"
    ".pipeloom .ink{fill:#f0f6fc}.pipeloom .soft{fill:#9ea7b3}"
    ".pipeloom .grid{stroke:#30363d}"
    ".pipeloom .memory{fill:#3d4654;stroke:#9ea7b3}"
    ".pipeloom .arrow{stroke:#c9d1d9}.pipeloom .head{fill:#c9d1d9}"
    ".pipeloom .wait{stroke:#ff7b72}.pipeloom .fault{fill:#ff7b72}}\n"
    "</style>\n";

}  // namespace

std::string Px(double value) {
  return absl::StrFormat("%.7g", std::round(value * 10) / 10 + 0.0);
}

std::string Fill(const char* color) {
  return absl::StrCat("fill=\"", color, "\"");
}

double TextWidth(const std::string& text, double size) {
  return Length(text) * size * kAdvance;
}

double RoundStep(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

std::string SvgDocument(const std::string& title, double width, double height,
                        const std::string& definitions,
                        const std::string& body) {
  const std::string size =
      absl::StrCat(R"(width=")", Px(width), R"(" height=")", Px(height));
  return absl::StrCat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" class="pipeloom" )", size,
      R"(" viewBox="0 0 )", Px(width), " ", Px(height),
      R"(" role="img" font-size="12" font-family="ui-monospace,Menlo,)",
      "Consolas,'DejaVu Sans Mono',monospace\">\n<title>", XmlText(title),
      "</title>\n", kStyle, definitions, R"(<rect class="page" rx="6" )", size,
      "\"/>\n", body, "</svg>\n");
}

}  // namespace pipeloom::viz
