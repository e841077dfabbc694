// A simulated schedule as a trace, in the form that a real run's tracer writes.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "viz/src/draw/formats.h"
#include "viz/src/draw/legend.h"

namespace pipeloom::viz {

Trace DrawTrace(const Picture& picture) {
  // Viewers count whole nanoseconds, and a double holds 15 digits of them.
  const double step = picture.timeline.step;
  double microseconds = 1000;
  while (step * microseconds > 1e12) microseconds /= 1000;
  while (step > 0 && step * microseconds < 100 && microseconds < 1e300)
    microseconds *= 1000;
  const Schedule& schedule = *picture.schedule;
  Trace trace{.name = schedule.name, .simulated = true};
  if (microseconds != 1000)
    absl::StrAppend(&trace.name, " (1 ms stands for ", 1000 / microseconds,
                    ")");
  const std::vector<std::string> faults = DescribeFaults(picture);
  for (const int rank : picture.ranks) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      const Action& action = picture.action({rank, index});
      const Interval& time = picture.time({rank, index});
      if (!picture.IsShown({rank, index})) continue;
      trace.spans.push_back({.rank = rank,
                             .track = IsMessage(action.kind) ? StreamId::kComm
                                      : IsCopy(action.kind)
                                          ? StreamId::kCopy
                                          : StreamId::kCompute,
                             .action = action,
                             .peer = PeerOf(schedule, action),
                             .start = time.start * microseconds,
                             .end = time.end * microseconds});
    }
    for (MemorySample sample : picture.memory[rank]) {
      if (!picture.InWindow({sample.time, sample.time})) continue;
      sample.time *= microseconds;
      trace.memory.push_back(sample);
    }
  }
  // Each fault, and each wait of a cycle, is a bar to the end of the step.
  for (size_t i = 0; i < faults.size(); ++i) {
    const size_t wait = i - picture.faults.size();
    const bool waits = i >= picture.faults.size();
    trace.spans.push_back(
        {.rank = waits ? picture.cycle[wait].rank : picture.ranks.front(),
         .track = StreamId::kComm,
         .label = faults[i],
         .start =
             waits ? picture.IssueTime(picture.cycle[wait]) * microseconds : 0,
         .end = picture.timeline.step * microseconds});
  }
  return trace;
}

}  // namespace pipeloom::viz
