// V-Min (Qi et al., "Pipeline Parallelism with Controllable Memory"): a V in
// which a microbatch never waits, taking one slot a rank both ways. It holds
// about a third of 1F1B's activations, and has no slack for unequal costs.

#include <cstdint>

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"
#include "schedules/src/patterns/building_block.h"

namespace pipeloom::generators {
namespace {

Schedule BuildVMin(const ScheduleSize& size) {
  const int64_t p = size.ranks;
  // The pause before the backward that keeps repeats from colliding.
  const int gap = p % 3 == 0 ? 2 : 0;
  BuildingBlock block = {.ranks = size.ranks,
                         .placement = PlaceStages(Placement::kV, size),
                         .period = 6};
  for (int down = 0; down < p; ++down) {
    const int up = (2 * size.ranks) - 1 - down;
    const int64_t rank = down;
    block.entries.push_back({Action::F(down, 0), rank});
    block.entries.push_back({Action::F(up, 0), (2 * p) - 1 - rank});
    block.entries.push_back({Action::I(up, 0), (2 * p) + gap + rank});
    block.entries.push_back({Action::I(down, 0), (4 * p) - 1 + gap - rank});
  }
  PlaceWeights(block);
  return FillGaps(Repeat(block, size.microbatches));
}

}  // namespace

Generator VMin() {
  return {.name = "v-min",
          .summary = "a V at a third of 1F1B's memory",
          .bubble = "about 2p(F+I+W)/3",
          .memory = "ceil((p+2)/3)",
          .stages_per_rank = StagesPerRank::Exactly(2),
          .generate = BuildVMin};
}

}  // namespace pipeloom::generators
