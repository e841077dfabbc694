// ZB-H1 (Qi et al., "Zero Bubble Pipeline Parallelism"): 1F1B with the backward
// split. Rank r keeps r weight halves back, and they fill the end of the step.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"

namespace pipeloom::generators {
namespace {

Schedule BuildZbH1(const ScheduleSize& size) {
  return BuildSchedule(size, Placement::kLoop, [&](int rank, RowBuilder& row) {
    for (int i = 0; i < size.ranks - 1 - rank; ++i) row.Forward();
    for (int i = 0; i < size.microbatches; ++i) {
      row.Forward();
      row.Input();
      if (row.deferred() > rank) row.Weight();
    }
  });
}

}  // namespace

Generator ZbH1() {
  return {.name = "zb-h1",
          .summary = "1F1B with weight gradients deferred",
          .bubble = "(p-1)(F+I-W)",
          .memory = "p",
          .generate = BuildZbH1};
}

}  // namespace pipeloom::generators
