// Follows the rows through the trainer's own code in a backward: custom
// functions, and hooks on what is no leaf.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_BACKWARD_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_BACKWARD_GUARD_H_

#include "executor/src/operators/scoped_callback.h"
#include "executor/src/rows/leftovers.h"
#include "executor/src/rows/row_watch.h"

namespace pipeloom::internal {

// Makes the backward from `outputs` throw if that code lets the rows act on
// each other, is not linear in a weight's gradient, or clips an activation's
// among replicas. `watch` has just seen their forward. Returns whether there is
// any such code, and the backward then has to run under a BackwardTap.
// It also throws if that code takes `leftovers` of another `microbatch`.
bool GuardBackward(RowWatch& watch, const Tensors& outputs, bool has_replicas,
                   const Leftovers& leftovers, int microbatch);

// It slows every node down.
struct BackwardTap : ScopedCallback {
  BackwardTap();
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_BACKWARD_GUARD_H_
