// Places a schedule's SEND and RECV nodes.
//
// NCCL has no tags, and a send may block until its receive is posted. So
// "send after the producer, receive before the consumer" hangs as soon as two
// messages cross:
//
//   rank 0:  0F1  0SEND_F1  0RECV_B0  0B0
//   rank 1:  1B0  1SEND_B0  1RECV_F1  1F1
//
// This pass picks one total order of all compute and all messages, and gives
// each rank its share of it:
//
//   rank 0:  0F1  0SEND_F1  0RECV_B0  0B0
//   rank 1:  1B0  1RECV_F1  1SEND_B0  1F1
//
// The earliest unfinished message then heads the queue at both its ends, so it
// can always finish, even if every action blocks its rank.

#ifndef PIPELOOM_LOWERING_PLACE_MESSAGES_H_
#define PIPELOOM_LOWERING_PLACE_MESSAGES_H_

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Keeps the order of `schedule`'s compute, drops any messages that it holds,
// and places them anew. The order comes from a timeline simulated at `costs`;
// wrong costs lose speed, never safety.
//
// Returns InvalidArgument if the compute is invalid or `costs` do not fit.
absl::StatusOr<Schedule> PlaceMessages(const Schedule& schedule,
                                       const Costs& costs = {});

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_PLACE_MESSAGES_H_
