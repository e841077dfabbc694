// The words and colours that the formats have in common.

#ifndef PIPELOOM_VIZ_SRC_DRAW_LEGEND_H_
#define PIPELOOM_VIZ_SRC_DRAW_LEGEND_H_

#include <string>
#include <vector>

#include "pipeloom/ir/schedule.h"
#include "viz/src/draw/picture.h"

namespace pipeloom::viz {

// "0F3", "(0F7;7B3)", or with the peer's rank, "0SEND_F3->1".
std::string Label(const Schedule& schedule, const Action& action);
// "4 ranks, 8 stages, 8 microbatches", and any skip connections.
std::string DescribeShape(const Schedule& schedule);
// "step 33, span 33, bubble 27.3%, peak memory 4".
std::string DescribeFigures(const Figures& figures);
std::string DescribeFigures(const Picture& picture);
// The faults, then the cycle with a numbered line for each of its actions.
std::vector<std::string> DescribeFaults(const Picture& picture);

// A legend's entry for a kind of compute, such as "F forward".
const char* Meaning(ActionKind kind);
// Paul Tol's "light" colours, which stay apart under the common kinds of colour
// blindness and carry black text. A rank's stages take turns at being `pale`.
const char* FillColor(ActionKind kind, bool pale = false);
// For each stage, whether it is drawn pale.
std::vector<bool> PaleStages(const std::vector<int>& placement);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_LEGEND_H_
