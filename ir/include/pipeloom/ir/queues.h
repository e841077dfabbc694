// The models of a transport under which a schedule's messages are judged.

#ifndef PIPELOOM_IR_QUEUES_H_
#define PIPELOOM_IR_QUEUES_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace pipeloom {

// Which messages of a rank share a queue, and so cannot pass each other. A
// schedule that is safe under one model is safe under those below it.
enum class Queues {
  kRank,       // all of them: one NCCL communicator on one stream
  kPair,       // those to and from one peer: PyTorch's isend and irecv on NCCL
  kDirection,  // one peer's activations; one peer's gradients
  kNone,       // none: a transport with tags
};

inline constexpr Queues kAllQueues[] = {Queues::kRank, Queues::kPair,
                                        Queues::kDirection, Queues::kNone};

// "rank", "pair", "direction" or "none".
std::string ToString(Queues queues);
// The reverse. The error lists the names.
absl::StatusOr<Queues> ParseQueues(std::string_view name);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_QUEUES_H_
