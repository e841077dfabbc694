// Optional passes from one compute order to another.

#ifndef PIPELOOM_LOWERING_REWRITES_H_
#define PIPELOOM_LOWERING_REWRITES_H_

#include <limits>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct ShardingOptions {
  // A REDUCE_GRAD after each stage's last weight gradient and its sends.
  bool reduce_grad = false;
  // An UNSHARD before each stage's first compute, a RESHARD after its last.
  bool unshard = false;
  // Past this many unsharded stages, a rank reshards the one that it needs
  // latest. An overlapped pair always has both its stages.
  int max_unsharded = std::numeric_limits<int>::max();
  // For each rank, how many stages it may gather for at a time. The default is
  // 1, which gathers nothing early.
  std::vector<int> lookahead;
};

// Adds sharding actions to a valid schedule. A stage that has actions of the
// kind asked for is left as it is.
Schedule InsertSharding(Schedule schedule, const ShardingOptions& options);

// The schedule as PyTorch's runtime needs it in the format "compute_comms",
// plain and under FSDP2. Its own messages stay, and so do its sharding actions
// if they are all that is needed. Returns FailedPrecondition for an invalid
// schedule, and for one that PyTorch would still get wrong.
absl::StatusOr<Schedule> ForPyTorch(Schedule schedule, const Costs& costs = {});

// Replaces each overlapped pair with its forward and then its backward, so that
// neither waits for the other's messages.
Schedule SplitPairs(Schedule schedule);

// The forward-only schedule in which a valid `schedule` evaluates: its
// forwards in their order, without messages or sharding actions.
Schedule ForwardOnly(const Schedule& schedule);

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_REWRITES_H_
