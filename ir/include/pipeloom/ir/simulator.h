// Predicts when each action of a schedule runs.

#ifndef PIPELOOM_IR_SIMULATOR_H_
#define PIPELOOM_IR_SIMULATOR_H_

#include <algorithm>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/memory.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct Interval {
  double start = 0;
  double end = 0;
};

struct Figures {
  // From 0 to the last action's end, and then the longest optimiser step.
  double step = 0;
  // The longest that any rank takes from its first start to the end of its
  // own optimiser step.
  double span = 0;
  // The busiest rank's idle share of `step`.
  double bubble = 0;
  // For each rank.
  std::vector<double> peak_memory;
  // What each stage was given of one stage's costs; see SpreadCosts().
  double stage_share = 1;
  // What each rank holds at its peak.
  std::vector<MemoryParts> parts;
  // The part of `step` that follows the last action.
  double optimizer_step = 0;
  // Whether these are milliseconds and bytes.
  bool has_units = false;
  // The most that each rank has offloaded at once. Empty without offloading.
  std::vector<double> host_memory;

  double most_memory() const {
    return peak_memory.empty() ? 0 : std::ranges::max(peak_memory);
  }
};

struct Timeline : Figures {
  // One interval for each action of Schedule::rows. Both ends of a message
  // run from when it leaves until it arrives. A copy runs beside the compute. A
  // sharding action is an instant, at the end of the compute before it.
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
// A rank's copies run one at a time, each once the compute before it in the row
// has ended. A backward waits for its RELOAD.
//
// Returns InvalidArgument if the compute or the copies are incomplete or have a
// cycle, or if `costs` do not fit the schedule.
absl::StatusOr<Timeline> Simulate(const Schedule& schedule,
                                  const Costs& costs = {},
                                  Queues queues = Queues::kRank);

// The most messages that each rank may hold at once, sent or received. The
// memory model charges for as many, and Lower() keeps to them. They depend on
// the order alone, so that lowering anew at other times still fits. Fails as
// Simulate() does.
absl::StatusOr<std::vector<int>> BufferCaps(const Schedule& schedule);

// A figure for people, with its unit if it has one.
std::string TimeText(const Figures& figures, double time);
// "27 -> 30 (+11.1%)", for the step and for the fullest rank's peak.
std::string StepTrend(const Figures& was, const Figures& now);
std::string MemoryTrend(const Figures& was, const Figures& now);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SIMULATOR_H_
