// Keeps the messages that a rank holds at once within a cap.
//
// A message is placed where its producer ends, so a rank behind a faster one
// would collect a buffer for each microbatch:
//
//   rank 1:  1RECV_F0  1F0  1RECV_F1  1RECV_F2  1RECV_F3  1F1 ...
//
// Holding the producers back until their receiver has room avoids that.

#ifndef PIPELOOM_LOWERING_SRC_PASSES_BUFFER_CAP_H_
#define PIPELOOM_LOWERING_SRC_PASSES_BUFFER_CAP_H_

#include <vector>

#include "absl/status/statusor.h"
#include "lowering/src/passes/timing.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

// A schedule with all its messages, and the times that gave their order.
struct Placement {
  Schedule schedule;
  Timing timing;
};

// For each action of a row that holds its messages, the buffers that must exist
// just after it: what has been received and not used, or made and not sent.
std::vector<int> BuffersNeeded(const Schedule& placed, const StageGraph& graph,
                               int rank);

// Returns ResourceExhausted if those are ever more than a rank's cap.
absl::Status CheckBuffers(const Schedule& placed, const std::vector<int>& caps);

// Places the messages of valid `compute` at `costs`, with senders held back. If
// that does not meet `caps`, it places them at the default costs, which need
// not meet them either.
absl::StatusOr<Placement> PlaceWithin(const Schedule& compute,
                                      const Costs& costs,
                                      const std::vector<int>& caps);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_PASSES_BUFFER_CAP_H_
