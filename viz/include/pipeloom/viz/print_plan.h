// Writes a Plan: each rank's NCCL calls, streams, events and slots.

#ifndef PIPELOOM_VIZ_PRINT_PLAN_H_
#define PIPELOOM_VIZ_PRINT_PLAN_H_

#include <string>

#include "absl/status/statusor.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/viz/options.h"

namespace pipeloom {

struct PrintPlanOptions {
  // Text, JSON, proto or DOT.
  OutputFormat format = OutputFormat::kText;
  // Show these ranks alone. In JSON and proto the others stay, without steps.
  Selection ranks;
  bool color = false;
};

// Returns FailedPrecondition if CheckPlan() refuses `plan`, and InvalidArgument
// for another format or a rank that it lacks.
absl::StatusOr<std::string> PrintPlan(const Plan& plan,
                                      const PrintPlanOptions& options = {});
// The same in pieces. Only DOT is ever in memory whole.
absl::Status PrintPlan(const Plan& plan, const PrintPlanOptions& options,
                       const ByteSink& sink);

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_PRINT_PLAN_H_
