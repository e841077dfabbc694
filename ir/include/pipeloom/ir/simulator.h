// Predicts when each action of a schedule runs.

#ifndef PIPELOOM_IR_SIMULATOR_H_
#define PIPELOOM_IR_SIMULATOR_H_

#include <algorithm>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct Interval {
  double start = 0;
  double end = 0;
};

struct Figures {
  // From 0 to the last action's end.
  double step = 0;
  // The longest that any rank takes from its first start to its last end.
  double span = 0;
  // The busiest rank's idle share of `step`.
  double bubble = 0;
  // For each rank. Message buffers are not counted.
  std::vector<double> peak_memory;
  // What each stage was given of one stage's costs; see SpreadCosts().
  double stage_share = 1;

  double most_memory() const {
    return peak_memory.empty() ? 0 : std::ranges::max(peak_memory);
  }
};

struct Timeline : Figures {
  // One interval for each action of Schedule::rows. Both ends of a message
  // run from when it leaves until `comm` later. A sharding action is an
  // instant, at the end of the compute before it.
  std::vector<std::vector<Interval>> rows;
};

// Starts every action as early as its rank and its inputs allow. Without
// messages in the schedule, each leaves at its producer's end.
//
// A schedule's own message leaves once the compute before its send has ended,
// the compute before its receive has started, and the messages ahead of it in
// both ends' queues have left. The queues are `queues`, or else the strictest
// under which the order is safe. Messages that are safe under none, or have
// another fault, are timed as if they were placed anew.
//
// Returns InvalidArgument if the compute is incomplete or has a cycle, or if
// `costs` do not fit the schedule.
absl::StatusOr<Timeline> Simulate(const Schedule& schedule,
                                  const Costs& costs = {},
                                  Queues queues = Queues::kRank);

// Applies the compute `action` to a rank's memory `level`, and returns the
// highest level on the way. A B changes it as an I and then a W would.
double ApplyMemory(const Action& action, const Costs& costs, double& level);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SIMULATOR_H_
