// What every picture of a schedule shows, whatever its format.

#ifndef PIPELOOM_VIZ_SRC_DRAW_PICTURE_H_
#define PIPELOOM_VIZ_SRC_DRAW_PICTURE_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/analysis.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/trace.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/viz/options.h"

namespace pipeloom::viz {

// One tensor's way from the compute that makes it to the compute that uses it.
// The send and the receive are kNone if the schedule lacks them.
struct Link {
  Message message;
  ActionRef producer;
  ActionRef send;
  ActionRef receive;
  ActionRef consumer;
};

struct Picture {
  // Outlives the picture.
  const Schedule* schedule = nullptr;
  Costs costs;
  Timeline timeline;
  Causes causes;
  // False if the compute cannot run. The timeline's rows are then a sketch
  // that skips the waits which cannot be met, and its figures mean nothing.
  bool predicted = true;
  // The links between ranks.
  std::vector<Link> links;
  // For each rank, in order of time.
  std::vector<std::vector<MemorySample>> memory;

  // Why the schedule is invalid, a line each.
  std::vector<std::string> faults;
  // The actions that the faults are about, sorted.
  std::vector<ActionRef> suspects;
  // A deadlock: each action waits for the next, and the last for the first.
  std::vector<ActionRef> cycle;

  // What to show: these ranks, over the time that these microbatches take.
  std::vector<int> ranks;
  Selection microbatches;
  Interval window;
  // The window was asked for, and may cut through the microbatches.
  bool is_cut = false;

  const Action& action(ActionRef ref) const { return schedule->at(ref); }
  const Interval& time(ActionRef ref) const {
    return timeline.rows[ref.rank][ref.index];
  }
  bool IsSuspect(ActionRef ref) const;
  // Whether the action belongs to a selected microbatch, or to none.
  bool IsSelected(const Action& action) const;
  // Whether it is selected, and not cut off.
  bool IsShown(ActionRef ref) const;
  // Whether some of `interval` lies in the window.
  bool InWindow(const Interval& interval) const;
  // When its rank gets to the action: its start, or for a message or a
  // sharding action, the end of the compute before it.
  double IssueTime(ActionRef ref) const;
  std::string PeakText(int rank) const {
    return MemoryText(timeline.peak_memory[rank], timeline.has_units);
  }
  // The duration of a short compute action, which sets a picture's scale.
  double TypicalDuration() const;
};

struct PictureOptions {
  Costs costs;
  Queues queues = Queues::kRank;
  Selection ranks;
  Selection microbatches;
  std::optional<Interval> time;
};

// Takes an invalid schedule too. Returns FailedPrecondition only if its indices
// are out of range, and InvalidArgument if `options` do not fit it.
absl::StatusOr<Picture> MakePicture(const Schedule& schedule,
                                    const PictureOptions& options);

// The time that each half of an overlapped pair takes of `whole`, by its share
// of the cost; `part` is one half, or the action itself.
Interval TimeOfPart(const Action& action, const Action& part,
                    const Interval& whole, const Costs& costs);

// The rank at a message's other end; kNone for any other action.
int PeerOf(const Schedule& schedule, const Action& action);

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_PICTURE_H_
