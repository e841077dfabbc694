// The verbs that generators are written in.

#ifndef PIPELOOM_SCHEDULES_ROW_BUILDER_H_
#define PIPELOOM_SCHEDULES_ROW_BUILDER_H_

#include <deque>
#include <functional>
#include <vector>

#include "pipeloom/ir/schedule.h"
#include "pipeloom/schedules/registry.h"

namespace pipeloom {

enum class Placement {
  kLoop,  // 0 1 2 0 1 2: each pass over the ranks starts at the first
  kV,     // 0 1 2 2 1 0: each pass turns back where the last one ended
};

// The rank of each stage.
std::vector<int> PlaceStages(Placement placement, const ScheduleSize& size);

// Writes one rank's row. A "chunk" is one of the rank's stages, counted from 0.
// Each verb takes the chunk's next microbatch.
//
// A verb writes nothing once its microbatch is past the last. So a generator
// whose phases need a full pipeline can count as if it had one: leaving whole
// microbatches out of a valid schedule keeps it valid.
class RowBuilder {
 public:
  RowBuilder(std::vector<int> stages, int microbatches);

  void Forward(int chunk = 0);
  void Backward(int chunk = 0);
  // The input half of a backward. Its weight half is deferred.
  void Input(int chunk = 0);
  // The oldest deferred weight half, if there is one.
  void Weight();
  // Both halves, one after the other, so that the gradient leaves between them.
  void InputThenWeight(int chunk = 0);
  // A forward and a full backward, as one action.
  void Overlap(int forward_chunk, int backward_chunk);

  int deferred() const { return static_cast<int>(deferred_.size()); }

  // Runs what is still deferred, and returns the row.
  std::vector<Action> Finish() &&;

 private:
  Action Next(ActionKind kind, int chunk);
  void Append(const Action& action);

  std::vector<int> stages_;
  int microbatches_;
  std::vector<int> forwards_;
  std::vector<int> backwards_;
  std::deque<Action> deferred_;
  std::vector<Action> row_;
};

// Calls `write_row` for each rank.
Schedule BuildSchedule(
    const ScheduleSize& size, Placement placement,
    const std::function<void(int rank, RowBuilder& row)>& write_row);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_ROW_BUILDER_H_
