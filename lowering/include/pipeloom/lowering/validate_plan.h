// A Plan where a schedule would do: to draw, simulate or validate it.

#ifndef PIPELOOM_LOWERING_VALIDATE_PLAN_H_
#define PIPELOOM_LOWERING_VALIDATE_PLAN_H_

#include "absl/status/statusor.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom {

// The compute that `plan` issues, and its messages if a schedule can hold them
// in that order. Returns FailedPrecondition if CheckPlan() refuses `plan`.
absl::StatusOr<Schedule> ScheduleOf(const Plan& plan);

// CheckPlan(), and then the expectations, budgets and baseline of `options`.
Validation ValidatePlan(const Plan& plan, const ValidateOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_VALIDATE_PLAN_H_
