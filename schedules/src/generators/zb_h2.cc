// ZB-H2 (Qi et al., "Zero Bubble Pipeline Parallelism"): ZB-H1 with twice the
// warm-up and twice the deferred weight halves, so that no rank waits between
// its first action and its last.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"

namespace pipeloom::generators {
namespace {

Schedule BuildZbH2(const ScheduleSize& size) {
  return BuildSchedule(size, Placement::kLoop, [&](int rank, RowBuilder& row) {
    for (int i = 0; i < 2 * (size.ranks - 1 - rank); ++i) row.Forward();
    for (int i = 0; i < size.microbatches; ++i) {
      row.Forward();
      row.Input();
      if (row.deferred() > 2 * rank) row.Weight();
    }
  });
}

}  // namespace

Generator ZbH2() {
  return {.name = "zb-h2",
          .summary = "ZB-H1 with twice the warm-up",
          .bubble = "(p-1)(F+I-2W)",
          .memory = "2p-1",
          .generate = BuildZbH2};
}

}  // namespace pipeloom::generators
