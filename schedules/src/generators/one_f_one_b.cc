// 1F1B: each rank runs one forward for every rank after it, then alternates a
// forward with a backward.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"

namespace pipeloom::generators {
namespace {

Schedule BuildOneFOneB(const ScheduleSize& size) {
  return BuildSchedule(size, Placement::kLoop, [&](int rank, RowBuilder& row) {
    for (int i = 0; i < size.ranks - 1 - rank; ++i) row.Forward();
    for (int i = 0; i < size.microbatches; ++i) {
      row.Forward();
      row.Backward();
    }
  });
}

}  // namespace

Generator OneForwardOneBackward() {
  return {.name = "1f1b",
          .summary = "one forward, one backward",
          .bubble = "(p-1)(F+I+W)",
          .memory = "p",
          .generate = BuildOneFOneB};
}

}  // namespace pipeloom::generators
