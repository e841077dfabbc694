// Lays out nodes in lanes so that edges point forward. Unlike the simulator it
// takes cycles, so it can draw what would never run.

#ifndef PIPELOOM_VIZ_SRC_DRAW_ARRANGE_H_
#define PIPELOOM_VIZ_SRC_DRAW_ARRANGE_H_

#include <vector>

#include "pipeloom/ir/schedule.h"

namespace pipeloom::viz {

// `to` starts at least `offset` after `from` starts. Each end is a lane and a
// place in it.
struct Constraint {
  ActionRef from;
  ActionRef to;
  double offset = 0;
};

// Returns the earliest start of each node, given each lane's `lengths`. The
// nodes of a lane keep their order and never overlap. Of constraints that form
// a cycle, one is ignored.
std::vector<std::vector<double>> Arrange(
    const std::vector<std::vector<double>>& lengths,
    std::vector<Constraint> constraints);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_ARRANGE_H_
