#include "lowering/src/passes/timing.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"

namespace pipeloom::internal {

// Scales by a power of two, which keeps costs like 1 and 0.25 in proportion.
// With about 20 bits for the largest, any schedule's total fits a double.
Costs InWholeNumbers(const Costs& given, const Schedule& compute) {
  const Costs costs =
      given.message_overhead == 0
          ? given
          : WithMessageOverhead(given, compute.placement, StageGraph(compute));
  // Each link's delay, as the size of a message at a bandwidth of 1.
  std::vector<double> delays(compute.num_stages());
  for (int stage = 0; stage + 1 < compute.num_stages(); ++stage)
    delays[stage] = costs.Delay({stage, stage + 1}, compute.placement);
  const bool delays_differ = costs.ranks_per_node > 0 || costs.bandwidth > 0;
  Costs whole = {.overlap = std::round(256 * costs.overlap) / 256};
  constexpr PerStage Costs::* kTimes[] = {
      &Costs::forward, &Costs::backward_input, &Costs::backward_weight};
  double largest = delays_differ ? std::ranges::max(delays) : costs.comm;
  for (const auto time : kTimes)
    largest = std::max(largest, std::ranges::max((costs.*time).values()));
  const int shift = largest > 0 ? 20 - std::ilogb(largest) : 0;
  for (const auto time : kTimes) {
    std::vector<double> values = (costs.*time).values();
    for (double& value : values)
      value = std::max(1.0, std::round(std::ldexp(value, shift)));
    whole.*time = (costs.*time).uniform() ? PerStage(values[0])
                                          : PerStage(std::move(values));
  }
  if (!costs.offload.is_zero()) {
    constexpr double kLongestCopy = 1 << 28;
    for (int stage = 0; stage < compute.num_stages(); ++stage) {
      whole.offload.Append(std::min(
          kLongestCopy, std::round(std::ldexp(costs.offload[stage], shift))));
    }
  }
  if (delays_differ) {
    for (double& delay : delays) delay = std::round(std::ldexp(delay, shift));
    whole.boundary = std::move(delays);
    whole.bandwidth = 1;
  } else {
    whole.comm = std::round(std::ldexp(costs.comm, shift));
  }
  return whole;
}

absl::StatusOr<Timing> PredictTiming(const Schedule& compute,
                                     const Costs& costs) {
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, compute.num_stages()));
  if (compute.num_stages() == 0)
    return absl::InvalidArgumentError("the schedule has no stages");
  // Only a valid schedule has a graph of stages to count its messages in.
  if (costs.message_overhead > 0) PIPELOOM_RETURN_IF_ERROR(Verify(compute));
  const Costs whole = InWholeNumbers(costs, compute);
  PIPELOOM_ASSIGN_OR_RETURN(Timeline timeline, Simulate(compute, whole));
  Timing timing{std::move(timeline), MessageTable<double>(compute, 0), whole};
  const StageGraph graph(compute);
  for (int rank = 0; rank < compute.num_ranks(); ++rank) {
    for (int index = 0; index < compute.rows[rank].size(); ++index) {
      graph.ForEachOutput(
          compute.rows[rank][index], [&](const Message& message) {
            timing.ready[message] = timing.timeline.rows[rank][index].end;
          });
    }
  }
  return timing;
}

}  // namespace pipeloom::internal
