// Writes the steps of a rank's OFFLOADs and RELOADs.
//
//   compute stream                       copy stream
//   0F3, record event 0                  wait for event 0; 0OFFLOAD3
//   ...                                  record event 1
//   wait for event 1, evict 0OFFLOAD3
//   ...
//   reserve for 0RELOAD3, record event 0 wait for event 0; 0RELOAD3
//   ...                                  record event 1
//   wait for event 1, 0B3

#ifndef PIPELOOM_LOWERING_SRC_PASSES_COPY_STEPS_H_
#define PIPELOOM_LOWERING_SRC_PASSES_COPY_STEPS_H_

#include <map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lowering/src/passes/step_writer.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::internal {

// A CopyPoint that does not depend on a row's messages.
struct CopyTurn {
  // The number of compute actions before it.
  int computed = 0;
  Action copy;
  bool releases = false;
};
using CopyTurns = std::vector<std::vector<CopyTurn>>;

// Those of each rank, as Simulate() has them at `costs`.
absl::StatusOr<CopyTurns> PlanCopies(const Schedule& schedule,
                                     const Costs& costs);

class CopyWriter {
 public:
  // Both must outlive it.
  CopyWriter(const std::vector<CopyTurn>& turns, StepWriter& out)
      : turns_(turns), out_(out) {}

  // Call these around each compute action in turn.
  void Before(const Action& compute);
  void After(const Action& compute);

 private:
  using Key = std::pair<int, int>;
  using Marks = std::map<Key, StepWriter::Mark>;

  void Await(Marks& marks, const Action& action);

  const std::vector<CopyTurn>& turns_;
  StepWriter& out_;
  size_t next_ = 0;
  int computed_ = 0;
  // By stage and microbatch: where its forward and its copies end.
  Marks saved_, offloaded_, reloaded_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_PASSES_COPY_STEPS_H_
