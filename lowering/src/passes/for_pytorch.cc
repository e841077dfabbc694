// ForPyTorch() of rewrites.h.

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "pipeloom/ir/report.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/validate.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/lowering/rewrites.h"

namespace pipeloom {
namespace {

// PyTorch keeps this many stages gathered, and gathers as early as that allows.
constexpr int kActiveStages = 3;

absl::Status Judge(const Schedule& schedule, Runtime runtime) {
  const Validation result = Validate(schedule, {.runtime = runtime});
  if (result.valid()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StripTrailingAsciiWhitespace(FormatFindings(result)));
}

}  // namespace

absl::StatusOr<Schedule> ForPyTorch(Schedule schedule, const Costs& costs) {
  PIPELOOM_RETURN_IF_ERROR(Judge(schedule, Runtime::kPipeloom));
  if (!HasMessages(schedule)) {
    PIPELOOM_ASSIGN_OR_RETURN(schedule, PlaceMessages(schedule, costs));
  }
  if (std::ranges::any_of(schedule.rows[0], IsSharding, &Action::kind) &&
      Judge(schedule, Runtime::kPyTorch).ok()) {
    return schedule;
  }
  for (std::vector<Action>& row : schedule.rows)
    std::erase_if(row,
                  [](const Action& each) { return IsSharding(each.kind); });
  const ShardingOptions options = {
      .reduce_grad = true,
      .unshard = true,
      .max_unsharded = kActiveStages,
      .lookahead = std::vector(schedule.num_ranks(), kActiveStages)};
  schedule = InsertSharding(std::move(schedule), options);
  PIPELOOM_RETURN_IF_ERROR(Judge(schedule, Runtime::kPyTorch));
  return schedule;
}

}  // namespace pipeloom
