// Makes a forward's values independent of chance, so that they can be compared
// with those of another forward.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_CALM_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_CALM_H_

#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_axis.h"

namespace pipeloom::internal {

// Under an OperatorTap, it overwrites what random operators give: dropout drops
// nothing, and noise is the same everywhere.
class Calm {
 public:
  // Whether chance is left, or batch norm, or a choice that may go another way
  // for a rounding error.
  bool is_erratic() const { return is_erratic_; }
  // How far rounding may move the outputs, as a share of their norm.
  double tolerance() const { return tolerance_; }

  static bool LooksInto(const c10::OperatorHandle& handle) {
    return IsComposite(handle);
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  bool is_erratic_ = false;
  double tolerance_ = 1e-6;
  int draws_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_CALM_H_
