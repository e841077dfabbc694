// Interleaved 1F1B: microbatches loop over the ranks v times, a round at a
// time. A rank warms up until the first round reaches its last chunk, with two
// more forwards for every rank after it, then alternates.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"
#include "schedules/src/generators/rounds.h"

namespace pipeloom::generators {
namespace {

Schedule BuildInterleaved(const ScheduleSize& size) {
  const Rounds rounds(size);
  return BuildSchedule(size, Placement::kLoop, [&](int rank, RowBuilder& row) {
    for (int i = 0, next = 0; i < rounds.count(); ++i) {
      const int ahead = rounds.lead(i) + Rounds::Stagger(size, rank, 2);
      for (; next <= i + ahead && next < rounds.count(); ++next) {
        row.Forward(rounds.ForwardChunk(next));
      }
      row.Backward(rounds.BackwardChunk(i));
    }
  });
}

}  // namespace

Generator Interleaved() {
  return {.name = "interleaved",
          .aliases = {"Interleaved1F1B"},
          .summary = "1F1B, looping over the ranks v times",
          .bubble = "(p-1)(F+I+W)/v",
          .memory = "p+(p-1)/v",
          .stages_per_rank = StagesPerRank::Any(2),
          .generate = BuildInterleaved,
          .takes_group = true};
}

}  // namespace pipeloom::generators
