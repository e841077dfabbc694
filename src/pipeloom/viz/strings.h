// Puts text and numbers into each output format. Names come from users, so
// each function takes any bytes.

#ifndef PIPELOOM_VIZ_STRINGS_H_
#define PIPELOOM_VIZ_STRINGS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pipeloom::viz {

// Printable(), for the content or a quoted attribute of an XML or HTML element.
std::string XmlText(std::string_view text);
// Printable(), for the inside of a quoted Graphviz label.
std::string DotText(std::string_view text);

// The shortest JSON number that reads back as `value`, or null if not finite.
std::string ExactNumber(double value);
// A JSON list of them.
std::string ExactNumbers(const std::vector<double>& values);
// For people: "33", "18.53", "1.25e-07".
std::string Number(double value);
// "27.3%" for 0.2727.
std::string Percent(double share);
// "1 rank", "4 ranks".
std::string Count(int64_t count, const char* one, const char* many);

// The number of characters in UTF-8 `text`.
int Length(std::string_view text);
// Breaks `text` into lines of at most `width` characters, at spaces where it
// can.
std::vector<std::string> Wrap(std::string_view text, int width);

// Wraps `text` in an ANSI style, such as "1;31", if `color` is set.
std::string Styled(const std::string& text, const char* style, bool color);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_STRINGS_H_
