#include "lowering/src/passes/copy_steps.h"

#include <vector>

#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

absl::StatusOr<CopyTurns> PlanCopies(const Schedule& schedule,
                                     const Costs& costs) {
  CopyTurns turns(schedule.num_ranks());
  if (!HasCopies(schedule)) return turns;
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline timeline, Simulate(schedule, costs));
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    const std::vector<Action>& row = schedule.rows[rank];
    int index = 0, computed = 0;
    for (const CopyPoint& point : CopyPoints(row, timeline.rows[rank])) {
      while (index < point.compute) computed += IsCompute(row[index++].kind);
      turns[rank].push_back({computed, row[point.copy], point.releases});
    }
  }
  return turns;
}

void CopyWriter::Await(Marks& marks, const Action& action) {
  const auto found = marks.extract({action.stage, action.microbatch});
  if (found.empty()) return;
  std::vector<StepWriter::Mark> one = {found.mapped()};
  out_.ComputeWaitsFor(one);
}

void CopyWriter::Before(const Action& compute) {
  if (turns_.empty()) return;
  for (; next_ < turns_.size() && turns_[next_].computed == computed_;
       ++next_) {
    const Action& copy = turns_[next_].copy;
    const Key key = {copy.stage, copy.microbatch};
    if (turns_[next_].releases) {
      Await(offloaded_, copy);
      out_.Add({.kind = StepKind::kEvict, .action = copy});
      continue;
    }
    const bool reloads = copy.kind == ActionKind::kReload;
    if (reloads) out_.Add({.kind = StepKind::kReserve, .action = copy});
    out_.CopiesWaitFor(reloads ? out_.Record(StreamId::kCompute)
                               : saved_.at(key));
    out_.Add(
        {.kind = StepKind::kCopy, .stream = StreamId::kCopy, .action = copy});
    (reloads ? reloaded_ : offloaded_)[key] = out_.Record(StreamId::kCopy);
  }
  ForEachPart(compute, [&](const Action& part) { Await(reloaded_, part); });
}

void CopyWriter::After(const Action& compute) {
  ++computed_;
  if (!turns_.empty() && (compute.kind == ActionKind::kForward ||
                          compute.kind == ActionKind::kOverlap))
    saved_[{compute.stage, compute.microbatch}] =
        out_.Record(StreamId::kCompute);
}

}  // namespace pipeloom::internal
