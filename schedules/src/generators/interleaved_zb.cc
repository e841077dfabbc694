// ZB-H1 on the interleaved order: one warm-up forward for every later rank
// instead of two, and rank r keeps r weight halves back.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"
#include "schedules/src/generators/rounds.h"

namespace pipeloom::generators {
namespace {

Schedule BuildInterleavedZb(const ScheduleSize& size) {
  const Rounds rounds(size);
  return BuildSchedule(size, Placement::kLoop, [&](int rank, RowBuilder& row) {
    const int warmup = rounds.lead() + Rounds::Stagger(size, rank, 1);
    const int kept_back =
        Rounds::Stagger(size, 0, 1) - Rounds::Stagger(size, rank, 1);
    for (int i = -warmup; i < rounds.count(); ++i) {
      if (i + warmup < rounds.count())
        row.Forward(rounds.ForwardChunk(i + warmup));
      if (i >= 0) row.Input(rounds.BackwardChunk(i));
      if (row.deferred() > kept_back) row.Weight();
    }
  });
}

}  // namespace

Generator InterleavedZb() {
  return {.name = "interleaved-zb",
          .aliases = {"InterleavedZeroBubble"},
          .summary = "ZB-H1, looping over the ranks v times",
          .bubble = "(p-1)(F+I-W)/v",
          .memory = "p",
          .stages_per_rank = StagesPerRank::Any(2),
          .generate = BuildInterleavedZb,
          .takes_group = true};
}

}  // namespace pipeloom::generators
