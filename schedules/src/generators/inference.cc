// Forwards alone, for evaluation. With several stages to a rank, microbatches
// loop over the ranks a round at a time.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"
#include "schedules/src/generators/rounds.h"

namespace pipeloom::generators {
namespace {

Schedule BuildInference(const ScheduleSize& size) {
  const Rounds rounds(size);
  return BuildSchedule(size, Placement::kLoop, [&](int, RowBuilder& row) {
    for (int i = 0; i < rounds.count(); ++i)
      row.Forward(rounds.ForwardChunk(i));
  });
}

}  // namespace

Generator Inference() {
  return {.name = "inference",
          .aliases = {"ForwardOnly"},
          .summary = "forwards only",
          .bubble = "(p-1)F/v",
          .memory = "m; 0 if memory_forward is 0",
          .stages_per_rank = StagesPerRank::Any(1),
          .forward_only = true,
          .generate = BuildInference};
}

}  // namespace pipeloom::generators
