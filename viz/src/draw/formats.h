// Draws a Picture in each format. PrintSchedule() is the public way in.

#ifndef PIPELOOM_VIZ_SRC_DRAW_FORMATS_H_
#define PIPELOOM_VIZ_SRC_DRAW_FORMATS_H_

#include <string>

#include "pipeloom/ir/trace.h"
#include "pipeloom/viz/options.h"
#include "viz/src/draw/picture.h"

namespace pipeloom::viz {

std::string DrawText(const Picture& picture, const TextStyle& style);
std::string DrawDot(const Picture& picture);
std::string DrawSvg(const Picture& picture);
// One unit of cost becomes a millisecond, unless viewers could not show that.
Trace DrawTrace(const Picture& picture);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_FORMATS_H_
