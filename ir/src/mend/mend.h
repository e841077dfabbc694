// The parts of mending that are no public interface.

#ifndef PIPELOOM_IR_SRC_MEND_MEND_H_
#define PIPELOOM_IR_SRC_MEND_MEND_H_

#include <optional>
#include <vector>

#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// The move of the action at `from` to before what is now at index `to`.
Move MoveIn(const Schedule& schedule, ActionRef from, int to);

// Whether the last stage takes its microbatches in order. PyTorch's runtime
// needs that, so no advice gives it up.
bool KeepsLossesInOrder(const Schedule& schedule);

// Moves sharding actions to where the compute needs them, which changes no
// wait, and returns how many. Each stage must have as many as it needs.
// `misplaced` gets the old places of the compute that could move instead.
int MendSharding(Schedule& schedule,
                 std::vector<ActionRef>* misplaced = nullptr);

// Adds `actions` to the rows of their stages, if that makes `schedule` valid.
std::optional<Schedule> AddActions(Schedule schedule,
                                   const std::vector<Action>& actions,
                                   Queues queues);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_MEND_MEND_H_
