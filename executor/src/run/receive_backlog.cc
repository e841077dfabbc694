#include "executor/src/run/receive_backlog.h"

#include <algorithm>

namespace pipeloom::internal {

ReceiveBacklog::ReceiveBacklog(const Plan& plan, int rank,
                               const StageGraph& graph, ShapeChannel& shapes)
    : plan_(plan),
      steps_(plan.ranks[rank].steps),
      graph_(graph),
      shapes_(shapes),
      sends_(plan.ranks[rank].num_slots) {}

bool ReceiveBacklog::Takes(const PlanStep& step) {
  return IsRecv(step.action.kind) &&
         (step.kind == StepKind::kShapes || step.kind == StepKind::kAllocate ||
          step.kind == StepKind::kTransfer);
}

absl::Status ReceiveBacklog::Add(const PlanStep& step) {
  const int peer = plan_.Peer(step.action);
  const bool is_next =
      step.kind == StepKind::kShapes &&
      std::ranges::none_of(waiting_, [&](const PlanStep* earlier) {
        return plan_.Peer(earlier->action) == peer;
      });
  waiting_.push_back(&step);
  return is_next ? shapes_.Expect(peer) : absl::OkStatus();
}

bool ReceiveBacklog::IsDue(const PlanStep& next) const {
  const PlanStep& first = *waiting_.front();
  if (first.kind != StepKind::kShapes ||
      shapes_.Arriving(plan_.Peer(first.action))) {
    return true;
  }
  switch (next.kind) {
    case StepKind::kCompute: {
      bool needed = false;
      graph_.ForEachInput(next.action, [&](const Message& input) {
        for (const PlanStep* step : waiting_)
          needed = needed || step->action.message() == input;
      });
      return needed;
    }
    case StepKind::kRelease:
      return IsSend(next.action.kind) && sends_[next.index] != nullptr &&
             &first < sends_[next.index];
    case StepKind::kAllReduce:
    case StepKind::kFinish:
      return true;
    case StepKind::kHold:
    case StepKind::kShapes:
    case StepKind::kAllocate:
    case StepKind::kTransfer:
    case StepKind::kPrepare:
    case StepKind::kRecord:
    case StepKind::kWait:
    case StepKind::kReserve:
    case StepKind::kCopy:
    case StepKind::kEvict:
      break;
  }
  return false;
}

const PlanStep* ReceiveBacklog::TakeDue(const PlanStep& next) {
  if (next.kind == StepKind::kTransfer) sends_[next.index] = &next;
  if (waiting_.empty() || !IsDue(next)) return nullptr;
  const PlanStep* const step = waiting_.front();
  waiting_.pop_front();
  return step;
}

// Shapes that are expected early can leave their sender at once.
absl::Status ReceiveBacklog::Ran(const PlanStep& step) {
  if (step.kind == StepKind::kAllocate) return absl::OkStatus();
  const int peer = plan_.Peer(step.action);
  const PlanStep* const end = steps_.data() + steps_.size();
  // An all-reduce may be made of sends too.
  const PlanStep* const next =
      std::find_if(&step + 1, end, [&](const PlanStep& later) {
        return later.kind == StepKind::kAllReduce ||
               (Takes(later) && later.kind != StepKind::kAllocate &&
                plan_.Peer(later.action) == peer);
      });
  return next != end && next->kind == StepKind::kShapes ? shapes_.Expect(peer)
                                                        : absl::OkStatus();
}

}  // namespace pipeloom::internal
