// Adds OFFLOADs and RELOADs to a finished order.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_OFFLOADER_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_OFFLOADER_H_

#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom::tuner {

struct OffloadTerms {
  double max_memory = 0;
  double max_host_memory = 0;
  // Each RELOAD comes only when its backward is due, which then waits for it.
  bool stalls = false;
};

// Offloads as little as brings each rank within the limit, or else comes as
// near as it can. `timeline` is that of `compute`, which has no other actions.
Schedule AddOffloads(const Schedule& compute, const Timeline& timeline,
                     const Costs& costs, const OffloadTerms& terms);

// Moves Ws forward, so that no rank keeps more than `most` of them waiting.
// What they need cannot be offloaded.
Schedule LimitWaitingWeights(Schedule compute, int most);
int MostWaitingWeights(const Schedule& compute);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_OFFLOADER_H_
