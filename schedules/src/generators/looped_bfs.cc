// Breadth-first looping: all microbatches pass one chunk before any enters the
// next, so a sharded stage is gathered once in each direction.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"

namespace pipeloom::generators {
namespace {

Schedule BuildLoopedBfs(const ScheduleSize& size) {
  return BuildSchedule(size, Placement::kLoop, [&](int, RowBuilder& row) {
    for (int chunk = 0; chunk < size.stages_per_rank; ++chunk) {
      for (int i = 0; i < size.microbatches; ++i) row.Forward(chunk);
    }
    for (int chunk = size.stages_per_rank - 1; chunk >= 0; --chunk) {
      for (int i = 0; i < size.microbatches; ++i) row.Backward(chunk);
    }
  });
}

}  // namespace

Generator LoopedBfs() {
  return {.name = "looped-bfs",
          .aliases = {"LoopedBFS"},
          .summary = "GPipe, looping over the ranks v times",
          .bubble = "(p-1)(F+I+W)/v",
          .memory = "m",
          .stages_per_rank = StagesPerRank::Any(2),
          .generate = BuildLoopedBfs};
}

}  // namespace pipeloom::generators
