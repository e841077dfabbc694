// Draws a Picture in each format. PrintSchedule() is the public way in.

#ifndef PIPELOOM_VIZ_SRC_DRAW_FORMATS_H_
#define PIPELOOM_VIZ_SRC_DRAW_FORMATS_H_

#include <string>
#include <vector>

#include "pipeloom/ir/trace.h"
#include "pipeloom/viz/options.h"
#include "pipeloom/viz/print_figures.h"
#include "viz/src/draw/picture.h"

namespace pipeloom::viz {

std::string DrawText(const Picture& picture, const TextStyle& style);
// DrawText() if that fits `style.height`. Otherwise an overview that does, or
// for a single microbatch DrawJourney().
std::string DrawScreen(const Picture& picture, const TextStyle& style);
// The selected microbatch's way through the stages, as a list.
std::string DrawJourney(const Picture& picture, const TextStyle& style);
std::string DrawDot(const Picture& picture);
std::string DrawSvg(const Picture& picture);
// One unit of cost becomes a millisecond, unless viewers could not show that.
Trace DrawTrace(const Picture& picture);

// A mark for each of `results` that has figures: its step against its memory.
std::string DrawScatter(const std::vector<SourceFigures>& results);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_FORMATS_H_
