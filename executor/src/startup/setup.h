// Checks what a trainer hands to Executor::Create, before anything is sent.

#ifndef PIPELOOM_EXECUTOR_SRC_STARTUP_SETUP_H_
#define PIPELOOM_EXECUTOR_SRC_STARTUP_SETUP_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

// Sorts `stages`, supplies the transport of a pipeline of one rank, and returns
// InvalidArgument for the first fault. `schedule` is valid.
absl::Status CompleteSetup(const Schedule& schedule, std::vector<Stage>& stages,
                           ExecutorOptions& options);

// The groups beyond the pipeline whose members switch Plans together.
struct CoupledGroup {
  Transport& transport;
  // For messages, such as "shard group 0".
  std::string name;
  // Otherwise its members may run other schedules, and only pool their costs.
  bool same_plan = true;
};
std::vector<CoupledGroup> CoupledGroupsOf(const ExecutorOptions& options);

// The largest of `groups` that have no member in common but this rank, and so
// are the dimensions of a grid.
std::vector<Transport*> GridOf(std::vector<Transport*> groups);
// That of the groups over which this rank's gradients are averaged.
std::vector<Transport*> ReplicaGridOf(const ExecutorOptions& options);
// Whether the loss that a call returns is of other pipelines too.
bool SharesOverReplicas(const ExecutorOptions& options);

// Returns InvalidArgument for a weight that can hold no gradient on `device`.
absl::Status CheckWeights(const Stage& stage, c10::Device device);

// The pipeline's, then the data-parallel one, then those of the other groups.
std::vector<std::shared_ptr<Transport>> TransportsOf(
    const ExecutorOptions& options);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_STARTUP_SETUP_H_
