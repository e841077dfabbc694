// What the ranks tell each other at start-up, before any tensor of the model
// moves.

#ifndef PIPELOOM_EXECUTOR_SRC_STARTUP_HANDSHAKE_H_
#define PIPELOOM_EXECUTOR_SRC_STARTUP_HANDSHAKE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/gradients/weights.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/lowering/rewrites.h"

namespace pipeloom::internal {

// What every rank's Plan needs to know of the other ranks' stages.
struct Agreement {
  TiedStages tied;
  ShardingOptions sharding;
  // Whether some rank takes over the overlapped pairs.
  bool keeps_pairs = true;
  StreamMode streams = StreamMode::kOne;
  Fence fence = Fence::kNone;
  // Why there is a fence.
  std::string unordered;
  // Whether changing shapes go over a host channel.
  bool host_channel = false;
  // Whether some rank reduces gradients with other pipelines.
  bool has_replicas = false;
  // The most replicas that any rank has, and which of them this pipeline is.
  int num_replicas = 1;
  int replica = 0;
  bool last_stage_has_replicas = true;
  // Whether a replica's loss counts by the size of its batch.
  bool weighs_replicas = false;
  // Whether a microbatch is to get what it would in the whole batch.
  bool checks_rows = true;
  // With no backward they reduce nothing, and so need not make the same calls.
  bool replicas_apart = false;
  // Whether every rank can time its work, and there are messages to reorder.
  bool can_measure = false;
  // Whether the first steps are timed.
  bool measures = false;
  // Its number among the executors that have run on the pipeline's group.
  int executor = 0;
  // A random number, not 0, that tells this pipeline's run from any other.
  uint64_t run_id = 0;
};

// Compares versions, settings and the digest of `plan` over the pipeline.
// Every rank returns the same FailedPrecondition, naming a difference.
absl::StatusOr<Agreement> GreetPipeline(const Schedule& schedule,
                                        const Plan& plan,
                                        const std::vector<Stage>& stages,
                                        const ExecutorOptions& options,
                                        int executor, Streams& streams);

// Compares the copies of the tied weights again.
absl::Status GreetTies(const std::vector<Stage>& stages,
                       const ExecutorOptions& options, Streams& streams);

// Compares settings over the coupled groups, whose members must also be the
// same rank of their pipelines. Replicas must have weights of one shape.
absl::Status GreetGroups(const Plan& plan, const Tensors& weights,
                         const Agreement& agreement,
                         const ExecutorOptions& options, Streams& streams);

// Compares the digest of a later Plan over the pipeline and the coupled groups.
absl::Status ComparePlans(const Plan& plan, const ExecutorOptions& options,
                          Streams& streams);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_STARTUP_HANDSHAKE_H_
