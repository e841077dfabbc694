#include "lowering/src/passes/step_writer.h"

#include <deque>
#include <utility>
#include <vector>

namespace pipeloom::internal {
namespace {

int TakeNumber(std::vector<int>& free, int& count) {
  if (free.empty()) return count++;
  const int number = free.back();
  free.pop_back();
  return number;
}

}  // namespace

void StepWriter::WaitFor(Mark mark) {
  int& awaited = awaited_[static_cast<int>(mark.stream)];
  if (mark.position <= awaited) return;
  awaited = mark.position;
  steps_[mark.position].index = 0;
  const StreamId other =
      mark.stream == StreamId::kCompute ? StreamId::kComm : StreamId::kCompute;
  steps_.push_back({.kind = StepKind::kWait, .stream = other});
}

int StepWriter::TakeSlot() { return TakeNumber(free_slots_, num_slots_); }

void StepWriter::Release(int slot, const Action& message) {
  steps_.push_back(
      {.kind = StepKind::kRelease, .index = slot, .action = message});
  free_slots_.push_back(slot);
}

// A stream waits for each record of the other at most once, and in order. So
// the k-th wait on one stream belongs to the k-th record kept on the other.
RankPlan StepWriter::Finish() && {
  RankPlan plan{.steps = std::move(steps_), .num_slots = num_slots_};
  std::erase_if(plan.steps, [](const PlanStep& step) {
    return step.kind == StepKind::kRecord && step.index == kNone;
  });
  std::deque<int> recorded[2];
  std::vector<int> free_events;
  for (PlanStep& step : plan.steps) {
    const int stream = static_cast<int>(step.stream);
    if (step.kind == StepKind::kRecord) {
      step.index = TakeNumber(free_events, plan.num_events);
      recorded[stream].push_back(step.index);
    } else if (step.kind == StepKind::kWait) {
      step.index = recorded[1 - stream].front();
      recorded[1 - stream].pop_front();
      free_events.push_back(step.index);
    }
  }
  return plan;
}

}  // namespace pipeloom::internal
