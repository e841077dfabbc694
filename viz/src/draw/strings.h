// Puts text and numbers into each output format. Names come from users, so
// each function takes any bytes.

#ifndef PIPELOOM_VIZ_SRC_DRAW_STRINGS_H_
#define PIPELOOM_VIZ_SRC_DRAW_STRINGS_H_

#include <string>
#include <string_view>
#include <vector>

namespace pipeloom::viz {

// Printable(), for the content or a quoted attribute of an XML or HTML element.
std::string XmlText(std::string_view text);
// Printable(), for the inside of a quoted Graphviz label.
std::string DotText(std::string_view text);

// Breaks `text` into lines of at most `width` characters, at spaces where it
// can.
std::vector<std::string> Wrap(std::string_view text, int width);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_STRINGS_H_
