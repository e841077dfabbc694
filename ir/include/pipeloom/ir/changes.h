// What changed between two schedules, in terms of their actions.

#ifndef PIPELOOM_IR_CHANGES_H_
#define PIPELOOM_IR_CHANGES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "pipeloom/ir/action.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

enum class ChangeKind : uint8_t {
  kMoved,     // to another place in its rank's order
  kSplit,     // a B became an I and a W
  kFused,     // an I and a W became a B
  kPaired,    // a forward and a backward became an overlapped pair
  kUnpaired,  // the reverse
  kAdded,
  kRemoved,
};

// "moved", "split", ...
const char* ToString(ChangeKind kind);

// What one change adds to a schedule that has all the others.
struct ChangeCost {
  enum class State : uint8_t {
    kUntried,
    kTied,  // without it alone, the schedule cannot run
    kKnown,
  };
  State state = State::kUntried;
  double step = 0;
  // Of the rank that holds most.
  double memory = 0;
  // For a move that adds nothing to a step which has grown: what it would add
  // as the only change. Moves that cause one delay hide each other's cost.
  double step_by_itself = 0;
};

// Such as "step +3, memory -1". Empty if it costs nothing that is known.
std::string ToString(const ChangeCost& cost);

struct Change {
  ChangeKind kind = ChangeKind::kMoved;
  // The B that was split or fused, the pair that was made or undone, or the
  // action that moved, came or went. It may be one half of a pair.
  Action action;
  // Its places in the two schedules; kNone where it has none. For a split or a
  // fusion one of them is the I's, and for a pair made or undone the F's.
  ActionRef before;
  ActionRef after;
  // The place of the W: after a split, or before a fusion.
  ActionRef weight;
  // The index in the second schedule's row that a moved or removed action, or
  // a fusion's W, would go back to.
  int home = kNone;
  // The index in the first schedule's row that a moved action would go to.
  int goal = kNone;
  // For a pair that was made: its backward stood before its forward.
  bool backward_leads = false;
  ChangeCost cost;

  // Its place before, if it tells of something that is gone; else after.
  ActionRef place() const {
    const bool gone =
        kind == ChangeKind::kUnpaired || kind == ChangeKind::kRemoved;
    return gone ? before : after;
  }
};

// Returns the changes in order of their place(), in O(n log n) time. The moves
// are as few as possible, so moving one action is one change. A stage that went
// to another rank takes its actions along, and those are not listed as moves.
//
// The schedules need not be valid. For two with the same placement, the result
// is empty only if their rows hold the same actions in the same order.
std::vector<Change> FindChanges(const Schedule& before, const Schedule& after);

// Undoes each change alone in `after`, and sorts them by what they cost, worst
// first. The work is bounded: of many changes to a large schedule, those on the
// critical path are tried first, and some stay untried.
void CostChanges(const Schedule& before, const Schedule& after,
                 const Costs& costs, std::vector<Change>& changes);

// What follows the kind, such as "0F2 from after 0F1 to after 0B1".
std::string Describe(const Change& change, const Schedule& before,
                     const Schedule& after);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_CHANGES_H_
