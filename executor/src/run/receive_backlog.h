// Keeps a host transport from idling on shapes that it does not need yet.
//
// A receive's place in the Plan is where its message is predicted to be ready.
// If shapes travel and the peer is late, the rank would block there with other
// work at hand. So the receive's steps are put off, in their order, until the
// shapes arrive, or until the rank is about to wait for that message or for any
// later one.
//
// The Plan's proof still holds. Whatever a rank waits for, it has first posted
// all that comes earlier in the total order, so the earliest unfinished message
// is posted at both its ends.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_RECEIVE_BACKLOG_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_RECEIVE_BACKLOG_H_

#include <deque>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/run/shape_channel.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

// Lasts for one call. It is shown each of the rank's steps in turn: those that
// it Takes() through Add(), and the others through TakeDue().
class ReceiveBacklog {
 public:
  ReceiveBacklog(const Plan& plan, int rank, const StageGraph& graph,
                 ShapeChannel& shapes);

  static bool Takes(const PlanStep& step);
  absl::Status Add(const PlanStep& step);

  // Removes and returns the first step if it should run before `next`, and
  // otherwise returns null.
  const PlanStep* TakeDue(const PlanStep& next);
  // Called once a step that was due has run.
  absl::Status Ran(const PlanStep& step);

 private:
  bool IsDue(const PlanStep& next) const;

  const Plan& plan_;
  const std::vector<PlanStep>& steps_;
  const StageGraph& graph_;
  ShapeChannel& shapes_;
  // These point into `steps_`, so they compare by their order in the Plan.
  std::deque<const PlanStep*> waiting_;
  // For each slot, its latest send.
  std::vector<const PlanStep*> sends_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_RECEIVE_BACKLOG_H_
