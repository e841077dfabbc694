// GPipe: every forward, then every backward.

#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/generators/generators.h"

namespace pipeloom::generators {
namespace {

Schedule BuildGPipe(const ScheduleSize& size) {
  return BuildSchedule(size, Placement::kLoop, [&](int, RowBuilder& row) {
    for (int i = 0; i < size.microbatches; ++i) row.Forward();
    for (int i = 0; i < size.microbatches; ++i) row.Backward();
  });
}

}  // namespace

Generator GPipe() {
  return {.name = "gpipe",
          .summary = "all forwards, then all backwards",
          .bubble = "(p-1)(F+I+W)",
          .memory = "m",
          .generate = BuildGPipe};
}

}  // namespace pipeloom::generators
