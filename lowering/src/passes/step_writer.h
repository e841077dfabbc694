// Writes one rank's steps, and looks after their events and slots. Not a
// public API.

#ifndef PIPELOOM_LOWERING_SRC_PASSES_STEP_WRITER_H_
#define PIPELOOM_LOWERING_SRC_PASSES_STEP_WRITER_H_

#include <cstddef>
#include <vector>

#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

class StepWriter {
 public:
  // A point on one stream that the other can wait for.
  struct Mark {
    StreamId stream = StreamId::kCompute;
    int position = kNone;
  };

  explicit StepWriter(size_t expected_steps) { steps_.reserve(expected_steps); }

  void Add(const PlanStep& step) { steps_.push_back(step); }

  // Marks what `stream` has been given so far. It costs an event only if it is
  // waited for.
  Mark Record(StreamId stream) {
    steps_.push_back({.kind = StepKind::kRecord, .stream = stream});
    return {stream, static_cast<int>(steps_.size()) - 1};
  }
  // Makes the other stream wait for `mark`, unless it has waited for a later
  // one.
  void WaitFor(Mark mark);

  int TakeSlot();
  // Adds the release of `slot`, which holds `message`, and frees its number.
  void Release(int slot, const Action& message);

  // Drops the records that nothing waits for, and numbers the events.
  RankPlan Finish() &&;

 private:
  // Until Finish(), a record's index is kNone if nothing waits for it.
  std::vector<PlanStep> steps_;
  // For each stream, its latest record that the other has waited for.
  int awaited_[2] = {kNone, kNone};
  int num_slots_ = 0;
  std::vector<int> free_slots_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_PASSES_STEP_WRITER_H_
