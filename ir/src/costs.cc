#include "pipeloom/ir/costs.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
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
                         bool is_time) {
  if (!cost.uniform() && cost.values().size() != num_stages) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "costs: \"%s\" lists %d values, but the schedule has %d stages; give "
        "one number, or one for each stage",
        key, cost.values().size(), num_stages));
  }
  for (int stage = 0; stage < cost.values().size(); ++stage) {
    const double value = cost[stage];
    const char* fault = !std::isfinite(value)        ? "not finite"
                        : std::abs(value) > kLargest ? "too large"
                        : is_time && value < 0       ? "a negative time"
                                                     : nullptr;
    if (fault == nullptr) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "costs: \"%s\"%s is %g, which is %s", key,
        cost.uniform() ? "" : absl::StrCat(" of stage ", stage), value, fault));
  }
  return absl::OkStatus();
}

// In units of which an old stage has `to`, and a new one `from`.
PerStage Spread(const PerStage& cost, int64_t from, int64_t to) {
  const auto share = [&](int64_t units) {
    return static_cast<double>(units) / static_cast<double>(to);
  };
  if (cost.uniform()) return cost[0] * share(from);
  std::vector<double> values(to);
  for (int64_t at = 0, end = 0; at < from * to; at = end) {
    end = std::min((at / to + 1) * to, (at / from + 1) * from);
    values[at / from] += cost.values()[at / to] * share(end - at);
  }
  return values;
}

}  // namespace

Costs SpreadCosts(const Costs& costs, int from, int to) {
  Costs spread = costs;
  if (from == to || to < 1) return spread;
  for (const auto& [key, field] : formats::kCostFields)
    spread.*field = Spread(costs.*field, from, to);
  return spread;
}

absl::Status CheckCosts(const Costs& costs, int num_stages) {
  const PerStage comm = costs.comm;
  const struct {
    const char* key;
    const PerStage& cost;
    bool is_time;
  } fields[] = {{"forward", costs.forward, true},
                {"backward_input", costs.backward_input, true},
                {"backward_weight", costs.backward_weight, true},
                {"comm", comm, true},
                {"memory_forward", costs.memory_forward, false},
                {"memory_input", costs.memory_input, false},
                {"memory_weight", costs.memory_weight, false}};
  for (const auto& field : fields) {
    PIPELOOM_RETURN_IF_ERROR(
        CheckValues(field.key, field.cost, num_stages, field.is_time));
  }
  return absl::OkStatus();
}

}  // namespace pipeloom
