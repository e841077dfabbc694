// Mends a schedule whose only fault is its order.

#ifndef PIPELOOM_LOWERING_REPAIR_H_
#define PIPELOOM_LOWERING_REPAIR_H_

#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

struct Repaired {
  // Valid, with the same actions in each row.
  Schedule schedule;
  // None if it was valid.
  std::vector<Move> moves;
};

// Takes as few moves as it can, and of those the ones that leave the shortest
// step at `costs`. Returns FailedPrecondition, with the cause, if no move can
// mend `schedule`, and InvalidArgument if `costs` do not fit it.
absl::StatusOr<Repaired> Repair(const Schedule& schedule,
                                const Costs& costs = {},
                                Queues queues = Queues::kRank);

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_REPAIR_H_
