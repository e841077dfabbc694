// Decides whether a schedule is complete, ordered and free of deadlock.

#ifndef PIPELOOM_IR_VERIFIER_H_
#define PIPELOOM_IR_VERIFIER_H_

#include "absl/status/status.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Which messages of a rank share a queue, and so cannot pass each other.
enum class Queues {
  kRank,       // all of them: one NCCL communicator on one stream
  kPair,       // those to and from one peer: PyTorch's isend and irecv on NCCL
  kDirection,  // one peer's activations; one peer's gradients
  kNone,       // none: a transport with tags
};

// Returns OK if `schedule` runs to its end on a transport of that model, and
// otherwise InvalidArgument, explaining the faults. Takes any value at all.
//
// A schedule without messages is valid when it is complete and its
// dependencies have no cycle; lowering then places its messages safely.
absl::Status Verify(const Schedule& schedule, Queues queues = Queues::kRank);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_VERIFIER_H_
