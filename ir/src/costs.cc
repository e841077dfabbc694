#include "pipeloom/ir/costs.h"

#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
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

}  // namespace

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
