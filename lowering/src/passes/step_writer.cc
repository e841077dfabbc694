#include "lowering/src/passes/step_writer.h"

#include <algorithm>
#include <functional>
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

void StepWriter::Wait(StreamId stream, int queue, Mark mark) {
  if (mark.position == kNone) return;
  const bool on_queue = stream != StreamId::kCompute;
  const bool of_copies = stream == StreamId::kCopy ||
                         steps_[mark.position].stream == StreamId::kCopy;
  const size_t index = (of_copies ? 0 : 2 + 2 * queue) + (on_queue ? 1 : 0);
  if (index >= awaited_.size()) awaited_.resize(index + 1, kNone);
  if (mark.position <= awaited_[index]) return;
  awaited_[index] = mark.position;
  ++steps_[mark.position].index;
  steps_.push_back({.kind = StepKind::kWait,
                    .stream = stream,
                    .index = mark.position,
                    .queue = on_queue ? queue : 0});
}

void StepWriter::ComputeWaitsFor(std::vector<Mark>& marks) {
  // The latest on each queue covers the others.
  std::ranges::sort(marks, std::greater(), &Mark::position);
  for (const Mark mark : marks) {
    if (mark.position != kNone)
      Wait(StreamId::kCompute, steps_[mark.position].queue, mark);
  }
  marks.clear();
}

void StepWriter::QueueWaitsFor(int queue, Mark mark) {
  Wait(StreamId::kComm, queue, mark);
}

void StepWriter::CopiesWaitFor(Mark mark) { Wait(StreamId::kCopy, 0, mark); }

int StepWriter::TakeSlot() { return TakeNumber(free_slots_, num_slots_); }

void StepWriter::Release(int slot, const Action& message) {
  steps_.push_back(
      {.kind = StepKind::kRelease, .index = slot, .action = message});
  free_slots_.push_back(slot);
}

// An event is free for another record once all its waits have been issued.
RankPlan StepWriter::Finish() && {
  RankPlan plan{.steps = std::move(steps_), .num_slots = num_slots_};
  std::vector<int> waits_left;
  std::vector<int> free_events;
  for (PlanStep& step : plan.steps) {
    if (step.kind == StepKind::kRecord) {
      const int waits = step.index;
      step.index =
          waits == 0 ? kNone : TakeNumber(free_events, plan.num_events);
      waits_left.resize(plan.num_events);
      if (waits > 0) waits_left[step.index] = waits;
    } else if (step.kind == StepKind::kWait) {
      step.index = plan.steps[step.index].index;
      if (--waits_left[step.index] == 0) free_events.push_back(step.index);
    }
  }
  std::erase_if(plan.steps, [](const PlanStep& step) {
    return step.kind == StepKind::kRecord && step.index == kNone;
  });
  return plan;
}

}  // namespace pipeloom::internal
