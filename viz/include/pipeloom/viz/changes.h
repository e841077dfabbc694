// What changed between two schedules, in terms of their actions.

#ifndef PIPELOOM_VIZ_CHANGES_H_
#define PIPELOOM_VIZ_CHANGES_H_

#include <cstdint>
#include <vector>

#include "pipeloom/ir/action.h"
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

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_CHANGES_H_
