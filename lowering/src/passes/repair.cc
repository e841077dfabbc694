#include "pipeloom/lowering/repair.h"

#include <utility>

#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/place_messages.h"

namespace pipeloom {

absl::StatusOr<Repaired> Repair(const Schedule& schedule, const Costs& costs,
                                Queues queues) {
  const MendOptions options{.queues = queues, .costs = costs};
  absl::StatusOr<Schedule> mended = MendOrder(schedule, options);
  if (absl::IsResourceExhausted(mended.status())) {
    PIPELOOM_ASSIGN_OR_RETURN(const Schedule compute,
                              MendOrder(WithoutMessages(schedule), options));
    mended = PlaceMessages(compute, costs);
  }
  PIPELOOM_RETURN_IF_ERROR(mended.status());
  std::vector<Move> moves = MovesBetween(schedule, *mended);
  return Repaired{*std::move(mended), std::move(moves)};
}

}  // namespace pipeloom
