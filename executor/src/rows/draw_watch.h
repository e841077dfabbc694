// Finds a stage or a loss that seeds a generator itself, so that each
// microbatch gets the noise that only the batch's first rows would.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_DRAW_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_DRAW_WATCH_H_

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_watch.h"

namespace pipeloom::internal {

// It serves the forwards of one stage in one call, each under an OperatorTap.
class DrawWatch {
 public:
  void NextMicrobatch(int microbatch, const RowWatch& rows) {
    microbatch_ = microbatch;
    rows_ = &rows;
  }
  const absl::Status& status() const { return status_; }

  static bool LooksInto(const OperatorCall& op) {
    return IsComposite(op.handle());
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  int microbatch_ = 0;
  const RowWatch* rows_ = nullptr;
  // By a digest of a generator's state after a draw: the microbatch that drew.
  absl::flat_hash_map<size_t, int> drawn_;
  absl::Status status_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_DRAW_WATCH_H_
