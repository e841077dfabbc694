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
  // By message.
  std::vector<Layout> layouts;
  // By edge, where shapes go from host to host: the largest tensors received.
  std::vector<Layout> largest;
  // Of the latest call's batch.
  uint64_t signature = 0;
  bool shapes_known = false;
  bool has_run = false;

  const Plan& next_plan() const {
    return learning && !shapes_known ? *learning : steady;
  }
};

// Lowers `schedule` as the options and the agreement ask, and applies
// ExecutorOptions::edit_plan. Of `lower`, it takes the costs, the cap on
// buffers and whether to send shapes.
absl::StatusOr<Plan> MakePlan(const Schedule& schedule,
                              const ExecutorOptions& options,
                              const Agreement& agreement, LowerOptions lower);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_PROGRAM_H_
