// When a rank's OFFLOADs and RELOADs take and free memory. The simulator counts
// by this, and lowering places its steps by it.

#ifndef PIPELOOM_IR_COPIES_H_
#define PIPELOOM_IR_COPIES_H_

#include <vector>

#include "pipeloom/ir/action.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom {

// Something that happens to a copy just before a compute action. Both are
// indices in their row.
struct CopyPoint {
  int compute = kNone;
  int copy = kNone;
  // An OFFLOAD has ended, and its memory is released. Otherwise the copy starts
  // before that compute ends, and a RELOAD takes its memory.
  bool releases = false;
};

// In the order in which they happen. `times` are those of Simulate().
std::vector<CopyPoint> CopyPoints(const std::vector<Action>& row,
                                  const std::vector<Interval>& times);

// The most that the row has on the host at once.
double HostMemory(const std::vector<Action>& row, const Costs& costs);

// Follows a rank's memory along its row, which must outlive it, as must
// `costs`.
class MemoryWalk {
 public:
  MemoryWalk(const std::vector<Action>& row, const std::vector<Interval>& times,
             const Costs& costs, double start)
      : level(start),
        row_(row),
        costs_(costs),
        points_(CopyPoints(row, times)) {}

  // These take rising indices, and return the highest level on the way. The
  // first applies what copies do before that action, and the second the action
  // too.
  double Reach(int index);
  double Pass(int index);

  double level;

 private:
  const std::vector<Action>& row_;
  const Costs& costs_;
  const std::vector<CopyPoint> points_;
  size_t next_ = 0;
};

}  // namespace pipeloom

#endif  // PIPELOOM_IR_COPIES_H_
