// ZB-V (Qi et al., "Zero Bubble Pipeline Parallelism"): a microbatch goes down
// the ranks and back up, so the first rank also holds the last stage and starts
// its backwards early. It has no bubble at 1F1B's memory.

#include <algorithm>
#include <utility>

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"
#include "schedules/src/patterns/building_block.h"

namespace pipeloom::generators {
namespace {

Schedule BuildZbV(const ScheduleSize& size) {
  const int p = size.ranks;
  const int m = std::max(size.microbatches, (2 * p) - 1);
  Schedule schedule =
      BuildSchedule(size, Placement::kV, [&](int rank, RowBuilder& row) {
        // Forwards, until the first microbatch comes back up.
        for (int i = 0; i < (2 * (p - rank)) - 1; ++i) row.Forward(kDown);
        for (int i = 0; i < rank; ++i) {
          row.Forward(kUp);
          row.Forward(kDown);
        }
        // The second chunk alone, until the first one's gradient arrives.
        for (int i = 0; i < p - rank; ++i) {
          row.Forward(kUp);
          row.InputThenWeight(kUp);
        }
        // The steady state.
        for (int i = 0; i < m - p; ++i) {
          row.Forward(kDown);
          row.InputThenWeight(kDown);
          row.Forward(kUp);
          row.InputThenWeight(kUp);
        }
        // Gradients drain, and weight halves fill the gaps between them.
        for (int i = 0; i < rank; ++i) {
          row.Input(kDown);
          row.Input(kUp);
        }
        for (int i = 0; i < p - rank; ++i) {
          row.Input(kDown);
          row.Weight();
        }
      });
  // Too few microbatches to fill the pipeline leave gaps where the others were.
  if (size.microbatches < m) return FillGaps(std::move(schedule));
  return schedule;
}

}  // namespace

Generator ZbV() {
  return {.name = "zb-v",
          .aliases = {"ZBVZeroBubble"},
          .summary = "down the ranks and back, with no bubble",
          .bubble = "0",
          .memory = "p",
          .stages_per_rank = StagesPerRank::Exactly(2),
          .generate = BuildZbV};
}

}  // namespace pipeloom::generators
