#include "pipeloom/ir/costs.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/stated_costs.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

// Small enough that no sum over a schedule overflows.
constexpr double kLargest = 1e100;

absl::Status CheckValues(const char* key, const PerStage& cost, int num_stages,
                         Measure measure) {
  if (!cost.uniform() && cost.values().size() != num_stages) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "costs: \"%s\" lists %d values, but the schedule has %d stages; give "
        "one number, or one for each stage",
        key, cost.values().size(), num_stages));
  }
  for (int stage = 0; stage < cost.values().size(); ++stage) {
    const double value = cost[stage];
    const char* fault = nullptr;
    if (value < 0 && measure != Measure::kChange)
      fault = measure == Measure::kTime ? "a negative time" : "negative";
    if (std::abs(value) > kLargest) fault = "too large";
    if (!std::isfinite(value)) fault = "not finite";
    if (fault == nullptr) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "costs: \"%s\"%s is %g, which is %s", key,
        cost.uniform() ? "" : absl::StrCat(" of stage ", stage), value, fault));
  }
  return absl::OkStatus();
}

// In units of which an old stage has `to`, and a new one `from`.
PerStage Spread(const PerStage& cost, int64_t from, int64_t to, bool adds_up) {
  const auto share = [&](int64_t units) {
    return static_cast<double>(units) / static_cast<double>(to);
  };
  if (cost.uniform()) return cost[0] * (adds_up ? share(from) : 1);
  std::vector<double> values(to);
  for (int64_t at = 0, end = 0; at < from * to; at = end) {
    end = std::min((at / to + 1) * to, (at / from + 1) * from);
    double& value = values[at / from];
    const double old = cost.values()[at / to];
    value = adds_up ? value + old * share(end - at) : std::max(value, old);
  }
  return values;
}

}  // namespace

Costs SpreadCosts(const Costs& costs, int from, int to) {
  Costs spread = costs;
  if (from == to || to < 1) return spread;
  for (const CostField& field : kCostFields) {
    spread.*field.member = Spread(costs.*field.member, from, to,
                                  field.measure != Measure::kPassing);
  }
  return spread;
}

absl::Status CheckCosts(const Costs& costs, int num_stages) {
  for (const CostField& field : kCostFields) {
    PIPELOOM_RETURN_IF_ERROR(
        CheckValues(field.key, costs.*field.member, num_stages, field.measure));
  }
  for (const auto& [key, member] : formats::kCostNumbers) {
    const bool is_time = member == &Costs::comm;
    PIPELOOM_RETURN_IF_ERROR(CheckValues(
        key, costs.*member, 1, is_time ? Measure::kTime : Measure::kHeld));
  }
  PIPELOOM_RETURN_IF_ERROR(
      CheckValues("ranks_per_node", costs.ranks_per_node, 1, Measure::kHeld));
  for (const double speed : {costs.bandwidth, costs.bandwidth_between_nodes}) {
    if (speed == 0 || speed >= 1 / kLargest) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("costs: a bandwidth is %g, which is too small", speed));
  }
  if (costs.overlap <= 1) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "costs: \"overlap\" is %g, and must be a share from 0 to 1",
      costs.overlap));
}

Costs WithMessageOverhead(Costs costs, const std::vector<int>& placement,
                          const StageGraph& graph) {
  const double overhead = std::exchange(costs.message_overhead, 0);
  if (overhead == 0) return costs;
  std::vector<double> forward(placement.size()), input(placement.size());
  for (int stage = 0; stage < placement.size(); ++stage) {
    const auto is_remote = [&](int other) {
      return placement[other] != placement[stage];
    };
    const auto messages = static_cast<double>(
        std::ranges::count_if(graph.producers(stage), is_remote) +
        std::ranges::count_if(graph.consumers(stage), is_remote));
    forward[stage] = costs.forward[stage] + messages * overhead;
    input[stage] = costs.backward_input[stage] + messages * overhead;
  }
  costs.forward = std::move(forward);
  costs.backward_input = std::move(input);
  return costs;
}

std::vector<double> OptimizerSteps(const Costs& costs,
                                   const std::vector<int>& placement,
                                   int num_ranks) {
  std::vector<double> steps(num_ranks);
  for (int stage = 0; stage < placement.size(); ++stage) {
    if (costs.tied_copy[stage] > 0 && placement[stage] != placement[0])
      steps[placement[stage]] = steps[placement[0]] = costs.tied_exchange;
  }
  for (int stage = 0; stage < placement.size(); ++stage)
    steps[placement[stage]] += costs.optimizer_step[stage];
  return steps;
}

}  // namespace pipeloom
