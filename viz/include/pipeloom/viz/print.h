// Writes a schedule as a picture, or in a stored form.

#ifndef PIPELOOM_VIZ_PRINT_H_
#define PIPELOOM_VIZ_PRINT_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/trace.h"
#include "pipeloom/ir/validate.h"
#include "pipeloom/viz/options.h"

namespace pipeloom {

struct PrintOptions {
  // CSV, JSON and proto are stored forms; the others are pictures.
  OutputFormat format = OutputFormat::kText;
  // Place the messages of a schedule that has none. Those that it has are
  // always shown.
  bool comms = false;
  // Keep the order of the compute, and place all messages anew.
  bool reorder = false;
  Costs costs;

  // For pictures: the model under which faults are marked, and what to show.
  Queues queues = Queues::kRank;
  Selection ranks;
  Selection microbatches;
  TextStyle text;
  // For HTML: a real run of this schedule, to lay against the prediction.
  std::optional<Trace> measured;
  // Beside it, times in `costs` are taken for milliseconds. The default ones
  // have no unit unless this says so, and are scaled to the run.
  bool costs_are_given = false;
  // With kPyTorch, add the messages and sharding actions that its runtime
  // needs, and refuse what it would still get wrong.
  Runtime runtime = Runtime::kPipeloom;
  // For pictures: show only this stretch of time.
  std::optional<Interval> time;
  // For text: list this microbatch's way through the stages.
  std::optional<int> follow;
};

// An invalid schedule is written too, and a picture marks its faults.
//
// Returns FailedPrecondition if its faults leave nothing to draw, or rule out
// the messages that a stored form was asked to hold. Returns InvalidArgument if
// `options` do not fit the schedule or the format.
absl::StatusOr<std::string> PrintSchedule(const Schedule& schedule,
                                          const PrintOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_PRINT_H_
