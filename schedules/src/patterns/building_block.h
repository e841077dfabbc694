// Schedules that repeat one microbatch's timetable at a fixed period, after Qi
// et al., "Pipeline Parallelism with Controllable Memory".

#ifndef PIPELOOM_SCHEDULES_SRC_PATTERNS_BUILDING_BLOCK_H_
#define PIPELOOM_SCHEDULES_SRC_PATTERNS_BUILDING_BLOCK_H_

#include <cstdint>
#include <vector>

#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// F, I and W take one slot of time each, and B takes two.
struct BuildingBlock {
  // When one action of microbatch 0 starts.
  struct Entry {
    Action action;
    int64_t slot = 0;
  };

  int ranks = 0;
  std::vector<int> placement;
  // Microbatch k runs k periods after microbatch 0.
  int64_t period = 0;
  std::vector<Entry> entries;
};

// Gives each I a W, in the first slot after it that no repeat of another entry
// takes. Each rank must have room for them in a period.
void PlaceWeights(BuildingBlock& block);

// Orders each rank's actions by their slots. The result is valid if every
// entry starts after those it depends on.
Schedule Repeat(const BuildingBlock& block, int microbatches);

// Closes the gaps that repeating leaves at both ends of a step. A rank that
// would wait runs a later action that is ready, provided that it never holds
// more activations than some rank already did; and once a rank's forwards are
// over, its Ws yield to its Is.
//
// `schedule` must be a valid chain of F, I and W, or of F alone, with each
// stage taking its microbatches in order.
Schedule FillGaps(Schedule schedule);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_SRC_PATTERNS_BUILDING_BLOCK_H_
