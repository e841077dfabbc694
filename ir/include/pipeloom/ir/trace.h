// A timeline as it is stored: what ran on each rank, and when. A simulated
// schedule and a real run share this form, so the same tools open both.

#ifndef PIPELOOM_IR_TRACE_H_
#define PIPELOOM_IR_TRACE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/action.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

// Times are in microseconds since Trace::origin.
struct TraceSpan {
  int rank = 0;
  StreamId track = StreamId::kCompute;
  // Absent for other work, such as an all-reduce, which `label` then names.
  std::optional<Action> action;
  std::string label;
  // The training step that it belongs to.
  int64_t step = 0;
  // For a message, the rank at the other end.
  int peer = kNone;
  double start = 0;
  double end = 0;
  // Free text that viewers show with the span, such as tensor shapes.
  std::string detail;

  friend bool operator==(const TraceSpan&, const TraceSpan&) = default;
};

// From `time` on, `rank` holds `value` of memory.
struct MemorySample {
  int rank = 0;
  double time = 0;
  double value = 0;

  friend bool operator==(const MemorySample&, const MemorySample&) = default;
};

struct Trace {
  // A label for people, usually the schedule's name.
  std::string name;
  // True for a prediction, false for a measurement.
  bool simulated = false;
  // Time 0, in microseconds since the Unix epoch. It lines up merged traces.
  int64_t origin = 0;
  // In any order. Spans may overlap.
  std::vector<TraceSpan> spans;
  std::vector<MemorySample> memory;

  friend bool operator==(const Trace&, const Trace&) = default;
};

// Writes the trace-event JSON that Perfetto and chrome://tracing open:
// compute and comm tracks for each rank in turn, and an arrow from each
// send to the receive of the same message and step. Times are kept to the
// nanosecond.
std::string TraceToJson(const Trace& trace);

// Reads what TraceToJson() writes, with the spans in order of their start.
// Returns InvalidArgument, naming the event, for other JSON, a damaged file or
// a newer version.
absl::StatusOr<Trace> ParseTrace(std::string_view json);

// Joins the traces of several ranks on the clock of the earliest origin, under
// the first one's name. The hosts' clocks are taken to agree.
Trace MergeTraces(std::vector<Trace> traces);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_TRACE_H_
