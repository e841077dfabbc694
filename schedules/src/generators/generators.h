// The built-in generators, each in a file of its own. Reach them by name,
// through registry.h.

#ifndef PIPELOOM_SCHEDULES_SRC_GENERATORS_GENERATORS_H_
#define PIPELOOM_SCHEDULES_SRC_GENERATORS_GENERATORS_H_

#include "pipeloom/schedules/registry.h"

namespace pipeloom::generators {

// A rank's two chunks in a V, by the way that forwards travel through them.
inline constexpr int kDown = 0;
inline constexpr int kUp = 1;

Generator GPipe();
Generator OneForwardOneBackward();
Generator Interleaved();
Generator LoopedBfs();
Generator ZbH1();
Generator ZbH2();
Generator InterleavedZb();
Generator ZbV();
Generator VHalf();
Generator VMin();
Generator DualPipeV();
Generator Inference();

}  // namespace pipeloom::generators

#endif  // PIPELOOM_SCHEDULES_SRC_GENERATORS_GENERATORS_H_
