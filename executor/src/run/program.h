// The Plans of one kind of call, training or evaluation, and its known shapes.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_PROGRAM_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_PROGRAM_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "executor/src/run/layout.h"
#include "executor/src/startup/handshake.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

struct Program {
  // Runs once the shapes are known, or always if they are dynamic.
  Plan steady;
  // Under static shapes, runs the step that learns them.
  std::optional<Plan> learning;
  std::vector<Layout> layouts;
  bool shapes_known = false;
  bool has_run = false;

  const Plan& next_plan() const {
    return learning && !shapes_known ? *learning : steady;
  }
};

// Lowers `schedule` as the options and the agreement ask, and applies
// ExecutorOptions::edit_plan.
absl::StatusOr<Plan> MakePlan(const Schedule& schedule,
                              const ExecutorOptions& options,
                              const Agreement& agreement, bool send_shapes);

// Every link that `plan` and the tied weights use, sorted.
std::vector<Link> LinksOf(const Plan& plan, const Agreement& agreement);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_PROGRAM_H_
