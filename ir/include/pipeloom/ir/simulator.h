// Predicts when each action of a schedule runs.

#ifndef PIPELOOM_IR_SIMULATOR_H_
#define PIPELOOM_IR_SIMULATOR_H_

#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct Interval {
  double start = 0;
  double end = 0;
};

struct Timeline {
  // One interval for each action of Schedule::rows. Both ends of a message
  // run from its producer's end until `comm` later. A sharding action is an
  // instant, at the end of the compute before it.
  std::vector<std::vector<Interval>> rows;
  // From 0 to the last action's end.
  double step = 0;
  // The longest that any rank takes from its first start to its last end.
  double span = 0;
  // The busiest rank's idle share of `step`.
  double bubble = 0;
  // For each rank. Message buffers are not counted.
  std::vector<double> peak_memory;
};

// Starts every action as early as its rank and its inputs allow. The order of
// a schedule's own messages plays no part.
//
// Returns InvalidArgument if the compute is incomplete or has a cycle, or if
// `costs` do not fit the schedule.
absl::StatusOr<Timeline> Simulate(const Schedule& schedule,
                                  const Costs& costs = {});

// Applies the compute `action` to a rank's memory `level`, and returns the
// highest level on the way. A B changes it as an I and then a W would.
double ApplyMemory(const Action& action, const Costs& costs, double& level);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SIMULATOR_H_
