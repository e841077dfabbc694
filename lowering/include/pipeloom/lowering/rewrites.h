// Optional passes from one compute order to another.

#ifndef PIPELOOM_LOWERING_REWRITES_H_
#define PIPELOOM_LOWERING_REWRITES_H_

#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct ShardingOptions {
  // A REDUCE_GRAD after each stage's last weight gradient and its sends.
  bool reduce_grad = false;
  // An UNSHARD before each stage's first compute, a RESHARD after its last.
  bool unshard = false;
};

// Adds sharding actions to a valid schedule. A stage that has actions of the
// kind asked for is left as it is.
Schedule InsertSharding(Schedule schedule, const ShardingOptions& options);

// The forward-only schedule in which a valid `schedule` evaluates: its
// forwards in their order, without messages or sharding actions.
Schedule ForwardOnly(const Schedule& schedule);

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_REWRITES_H_
