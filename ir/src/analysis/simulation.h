// Simulate(), with what the analyses need to know besides the times.

#ifndef PIPELOOM_IR_SRC_ANALYSIS_SIMULATION_H_
#define PIPELOOM_IR_SRC_ANALYSIS_SIMULATION_H_

#include <algorithm>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/action_index.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom {

// The start or the end of a compute node. With no node, time 0.
struct Moment {
  int node = kNone;
  bool is_start = false;
};

struct Simulation {
  ActionIndex index;
  Timeline timeline;
  // Whether the schedule's own messages were timed.
  bool times_messages = false;
  // If so, and with `trace`: at each send's node, when its message leaves.
  std::vector<Moment> departures;
};

absl::StatusOr<Simulation> RunSimulation(const Schedule& schedule,
                                         const Costs& costs,
                                         Queues queues = Queues::kRank,
                                         bool trace = false);

// Puts row[from] just before what is now row[to], or last.
template <typename T>
void MoveWithin(std::vector<T>& row, int from, int to) {
  const auto at = [&](int index) { return row.begin() + index; };
  if (to < from) {
    std::rotate(at(to), at(from), at(from + 1));
  } else if (to > from) {
    std::rotate(at(from), at(from + 1), at(to));
  }
}

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_ANALYSIS_SIMULATION_H_
