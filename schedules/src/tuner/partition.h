// Proposes ways to split a model's layers into stages.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_PARTITION_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_PARTITION_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "pipeloom/ir/layers.h"
#include "pipeloom/schedules/objective.h"
#include "schedules/src/tuner/problem.h"

namespace pipeloom::tuner {

struct PartitionRequest {
  // No more stages than there are layers.
  std::vector<int> placement;
  int microbatches = 0;
  double max_memory = 0;
  Objective objective = Objective::kStep;
  uint64_t seed = 0;
  // As for Problem.
  int buffers = kLeastBuffers;
  // Ends the search early by returning true.
  std::function<bool()> should_stop;
};

// Anneals the boundaries and the recomputation, judging a split by its ranks'
// lower bounds. If it finds none that fits, returns the nearest.
LayerSplit FastestSplit(const LayerCosts& layers,
                        const PartitionRequest& request);

// The same search for the least memory. It ignores the limit and the objective.
LayerSplit SmallestSplit(const LayerCosts& layers,
                         const PartitionRequest& request);

struct Refined {
  LayerSplit split;
  Candidate best;
  int64_t iterations = 0;
};

// Bounds miss the idle time that lumpy stages and tight memory cause. This goes
// on varying the split, and judges each by a real order: the last one while it
// still fits, or else a list schedule, after a few sweeps. `order` may be
// empty.
Refined RefineSplit(const LayerCosts& layers, const PartitionRequest& request,
                    LayerSplit split, Order order, int64_t iterations);

// No split, placement or order does better on this many ranks.
double LayersLowerBound(const LayerCosts& layers, int ranks, int microbatches);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_PARTITION_H_
