// DualPipeV (DeepSeek): a V whose steady state pairs one chunk's forward with
// the other's backward, so that a model can hide each one's collectives behind
// the other's compute.

#include <algorithm>

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"

namespace pipeloom::generators {
namespace {

Schedule BuildDualPipeV(const ScheduleSize& size) {
  const int p = size.ranks;
  const int m = std::max(size.microbatches, 2 * p);
  return BuildSchedule(size, Placement::kV, [&](int rank, RowBuilder& row) {
    const int later = p - 1 - rank;
    // Warm up: the first chunk, then both, then the second with its backward.
    for (int i = 0; i < 2 * later; ++i) row.Forward(kDown);
    for (int i = 0; i <= rank; ++i) {
      row.Forward(kDown);
      row.Forward(kUp);
    }
    for (int i = 0; i < later; ++i) {
      row.InputThenWeight(kUp);
      row.Forward(kUp);
    }
    // The steady state. The last rank's first forward does not wait for a pair.
    for (int i = 0; i <= m - (2 * p) + rank; ++i) {
      if (i == 0 && later == 0) {
        row.Forward(kDown);
        row.Backward(kUp);
      } else {
        row.Overlap(kDown, kUp);
      }
      row.Overlap(kUp, kDown);
    }
    // The first chunk has no forwards left.
    for (int i = 0; i < later; ++i) {
      row.Backward(kUp);
      row.Overlap(kUp, kDown);
    }
    // Backwards alone, of which the later half are split.
    for (int i = 0; i < 2 * (rank + 1); ++i) {
      const int chunk = i % 2 == 0 ? kUp : kDown;
      if (i <= rank) {
        row.Backward(chunk);
      } else {
        row.Input(chunk);
      }
    }
    // Weight halves fill the gaps between the last gradients.
    for (int i = 0; i < later; ++i) {
      row.Weight();
      row.Input(kDown);
    }
  });
}

}  // namespace

Generator DualPipeV() {
  return {.name = "dualpipe-v",
          .aliases = {"DualPipeV"},
          .summary = "a V that overlaps forwards with backwards",
          .bubble = "(p-1)(2F+I-W)/2",
          .memory = "p+1/2",
          .stages_per_rank = StagesPerRank::Exactly(2),
          .generate = BuildDualPipeV};
}

}  // namespace pipeloom::generators
