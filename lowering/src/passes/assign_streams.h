// Turns rows with messages into steps on the compute stream and on queues.
//
// The steps keep the row's order, and every wait points backwards in it. A
// message that overlaps compute looks like this:
//
//   compute stream                       comm stream
//   allocate slot 0, record event 0
//   0F1                                  wait for event 0; receive into slot 0
//   hold slot 1, record event 1          record event 2
//   wait for event 2                     wait for event 1; send slot 1
//   0B0, release slot 0                  record event 0
//   ...
//   wait for event 0, release slot 1
//
// Were the buffer allocated after 0F1, the receive could not start until 0F1
// had ended. Were slot 1 released with no wait, the allocator could hand its
// memory to later compute while the send still reads it.

#ifndef PIPELOOM_LOWERING_SRC_PASSES_ASSIGN_STREAMS_H_
#define PIPELOOM_LOWERING_SRC_PASSES_ASSIGN_STREAMS_H_

#include <vector>

#include "lowering/src/passes/copy_steps.h"
#include "lowering/src/passes/timing.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/lowering/lower.h"

namespace pipeloom::internal {

// `placed` is valid under Queues::kRank and holds all its messages. Those of
// `collectives` that reduce a stage's gradients start as `options` say; the
// others end the step, in their order. `placed` fits `caps`, which has each
// rank's most buffers or is empty.
Plan AssignStreams(const Schedule& placed, const Timing& timing,
                   std::vector<Collective> collectives,
                   const LowerOptions& options, const std::vector<int>& caps,
                   const CopyTurns& copies);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_PASSES_ASSIGN_STREAMS_H_
