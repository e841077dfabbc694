// What the SVG pictures share. Lengths are in pixels.

#ifndef PIPELOOM_VIZ_SRC_DRAW_SVG_PARTS_H_
#define PIPELOOM_VIZ_SRC_DRAW_SVG_PARTS_H_

#include <string>

namespace pipeloom::viz {

// A character's width as a share of the font's size, rounded up.
inline constexpr double kAdvance = 0.61;

std::string Px(double value);
std::string Fill(const char* color);
// All text is in a fixed-width font, so its extent needs no measuring.
double TextWidth(const std::string& text, double size);
// 1, 2 or 5 times a power of ten, and at least `least`.
double RoundStep(double least);

// `body` on a background, with the style classes that it may use.
std::string SvgDocument(const std::string& title, double width, double height,
                        const std::string& definitions,
                        const std::string& body);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_SVG_PARTS_H_
