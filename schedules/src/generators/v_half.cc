// V-Half (Qi et al., "Pipeline Parallelism with Controllable Memory"): a V in
// which a microbatch takes two slots a rank going down and one coming up. It
// holds about half of 1F1B's activations.

#include <cstdint>

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"
#include "schedules/src/patterns/building_block.h"

namespace pipeloom::generators {
namespace {

Schedule BuildVHalf(const ScheduleSize& size) {
  const int64_t p = size.ranks;
  // The pause before the backward that keeps repeats from colliding.
  const int gap = p % 2 == 0 ? 3 : 0;
  BuildingBlock block = {.ranks = size.ranks,
                         .placement = PlaceStages(Placement::kV, size),
                         .period = 6};
  for (int down = 0; down < p; ++down) {
    const int up = (2 * size.ranks) - 1 - down;
    const int64_t rank = down;
    block.entries.push_back({Action::F(down, 0), 2 * rank});
    block.entries.push_back({Action::F(up, 0), (3 * p) - 2 - rank});
    block.entries.push_back({Action::I(up, 0), (3 * p) - 1 + gap + (2 * rank)});
    block.entries.push_back({Action::I(down, 0), (6 * p) - 2 + gap - rank});
  }
  PlaceWeights(block);
  return FillGaps(Repeat(block, size.microbatches));
}

}  // namespace

Generator VHalf() {
  return {.name = "v-half",
          .summary = "a V at half of 1F1B's memory",
          .bubble = "about p(F+I+W)/2",
          .memory = "ceil((p+1)/2)",
          .stages_per_rank = StagesPerRank::Exactly(2),
          .generate = BuildVHalf};
}

}  // namespace pipeloom::generators
