#include "pipeloom/lowering/validate_plan.h"

#include <string>
#include <utility>
#include <vector>

#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/plan_checker.h"

namespace pipeloom {

absl::StatusOr<Schedule> ScheduleOf(const Plan& plan) {
  if (const absl::Status checked = CheckPlan(plan); !checked.ok())
    return absl::FailedPreconditionError(checked.message());
  Schedule schedule{plan.name, plan.num_microbatches, plan.placement,
                    plan.skips};
  for (const RankPlan& rank : plan.ranks) {
    std::vector<Action>& row = schedule.rows.emplace_back();
    for (const PlanStep& step : rank.steps) {
      if (step.kind == StepKind::kCompute || step.kind == StepKind::kTransfer ||
          step.kind == StepKind::kCopy)
        row.push_back(step.action);
    }
  }
  if (FindFaults(schedule, {.advise = false}).errors.empty()) return schedule;
  return WithoutMessages(std::move(schedule));
}

Validation ValidatePlan(const Plan& plan, const ValidateOptions& options) {
  const absl::StatusOr<Schedule> schedule = ScheduleOf(plan);
  Validation result{.source = plan.name, .verdict = Verdict::kInvalid};
  if (!schedule.ok()) {
    result.findings.push_back(
        {{.code = DiagnosticCode::kPlan,
          .message = std::string(schedule.status().message())}});
  } else if (options.runtime == Runtime::kPyTorch) {
    result.findings.push_back(
        {{.code = DiagnosticCode::kRuntime,
          .message = "this is a Plan, and PyTorch reads only schedules"}});
  } else {
    result = Validate(*schedule, options);
  }
  result.is_plan = true;
  return result;
}

}  // namespace pipeloom
