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
  // A point on one stream that another can wait for.
  struct Mark {
    int position = kNone;
  };

  explicit StepWriter(size_t expected_steps) { steps_.reserve(expected_steps); }

  void Add(const PlanStep& step) { steps_.push_back(step); }

  // Marks what a stream has been given so far. It costs an event only if it is
  // waited for.
  Mark Record(StreamId stream, int queue = 0) {
    steps_.push_back({.kind = StepKind::kRecord,
                      .stream = stream,
                      .index = 0,
                      .queue = queue});
    return {static_cast<int>(steps_.size()) - 1};
  }

  // Makes the compute stream wait for marks on queues, or a queue for one on
  // the compute stream, unless it has waited for a later one there.
  void ComputeWaitsFor(std::vector<Mark>& marks);
  void QueueWaitsFor(int queue, Mark mark);
  void CopiesWaitFor(Mark mark);

  int slots_in_use() const {
    return num_slots_ - static_cast<int>(free_slots_.size());
  }
  int TakeSlot();
  // Adds the release of `slot`, which holds `message`, and frees its number.
  void Release(int slot, const Action& message);

  // Drops the records that nothing waits for, and numbers the events.
  RankPlan Finish() &&;

 private:
  void Wait(StreamId stream, int queue, Mark mark);

  // Until Finish(), a record's index counts its waits, and a wait's is the
  // position of its record.
  std::vector<PlanStep> steps_;
  // For the copy stream and each queue, in each direction: the latest record
  // that has been waited for.
  std::vector<int> awaited_;
  int num_slots_ = 0;
  std::vector<int> free_slots_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_PASSES_STEP_WRITER_H_
