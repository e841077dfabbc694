#include "pipeloom/ir/simulator.h"

#include <algorithm>
#include <vector>

#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"

namespace pipeloom {
namespace {

// When each node ends, with each action's interval written to `timeline`.
std::vector<double> RunCompute(const OrderedCompute& compute,
                               const Costs& costs, Timeline& timeline) {
  const ActionIndex& index = compute.index;
  const Schedule& schedule = index.schedule();
  std::vector<double> ends(index.size());
  std::vector<double> clocks(schedule.num_ranks());
  ActionRef at{0, 0};
  for (int node : compute.order) {
    if (!index.OnRank(node, at.rank)) at = index.ref(node);
    at.index = node - index.node({at.rank, 0});
    const Action& action = schedule.at(at);
    if (IsMessage(action.kind)) continue;
    double start = clocks[at.rank];
    index.stages().ForEachInput(action, [&](const Message& input) {
      if (schedule.placement[input.source] != at.rank)
        start = std::max(start, ends[index.Producer(input)] + costs.comm);
    });
    clocks[at.rank] = ends[node] = start + costs.Duration(action);
    timeline.rows[at.rank][at.index] = {start, ends[node]};
  }
  return ends;
}

}  // namespace

double ApplyMemory(const Action& action, const Costs& costs, double& level) {
  double peak = level;
  ForEachPart(action, [&](const Action& part) {
    const auto change = [&](const PerStage& amount) {
      level += amount[part.stage];
      peak = std::max(peak, level);
    };
    const bool both = part.kind == ActionKind::kBackward;
    if (part.kind == ActionKind::kForward) change(costs.memory_forward);
    if (both || part.kind == ActionKind::kBackwardInput)
      change(costs.memory_input);
    if (both || part.kind == ActionKind::kBackwardWeight)
      change(costs.memory_weight);
  });
  return peak;
}

absl::StatusOr<Timeline> Simulate(const Schedule& schedule,
                                  const Costs& costs) {
  PIPELOOM_ASSIGN_OR_RETURN(const OrderedCompute compute,
                            OrderCompute(schedule));
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, schedule.num_stages()));
  Timeline timeline;
  for (const std::vector<Action>& row : schedule.rows)
    timeline.rows.emplace_back(row.size());
  const std::vector<double> ends = RunCompute(compute, costs, timeline);

  double busiest = 0;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    double first = -1, last = 0, busy = 0, level = 0, peak = 0;
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      Interval& interval = timeline.rows[rank][i];
      if (IsMessage(action.kind)) {
        const int producer = compute.index.Producer(action.message());
        const double ready = producer == kNone ? last : ends[producer];
        interval = {ready, ready + costs.comm};
      } else if (IsCompute(action.kind)) {
        if (first < 0) first = interval.start;
        last = interval.end;
        busy += costs.Duration(action);
        peak = std::max(peak, ApplyMemory(action, costs, level));
      }
    }
    timeline.step = std::max(timeline.step, last);
    timeline.span = std::max(timeline.span, last - first);
    timeline.peak_memory.push_back(peak);
    busiest = std::max(busiest, busy);
  }
  if (timeline.step > 0)
    timeline.bubble = std::max(0.0, 1 - busiest / timeline.step);
  return timeline;
}

}  // namespace pipeloom
