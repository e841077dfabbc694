// Makes a forward's values independent of chance, so that they can be compared
// with those of another forward.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_CALM_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_CALM_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_axis.h"
#include "executor/src/rows/row_watch.h"

namespace pipeloom::internal {

// Under an OperatorTap, it overwrites what random operators give. Dropout drops
// nothing of the rows. Any other draw of the first forward stands, since a
// cache may keep it, and the second gets the same. So it does for batch norm.
class Calm {
 public:
  // `rows` sees the same forwards.
  explicit Calm(const RowWatch& rows) : watch_(rows) {}

  // The second has the last `rows` of the first's `all_rows`.
  void BeginSecond(int64_t rows, int64_t all_rows);

  // Whether chance is left, or a choice that may go another way
  // for a rounding error.
  bool is_erratic() const { return is_erratic_ || !draws_.empty(); }
  // How far rounding may move the outputs, as a share of their norm.
  double tolerance() const { return tolerance_; }

  static bool LooksInto(const OperatorCall& op) {
    return IsComposite(op.handle());
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  struct Draw {
    // Of the operator, and of its numbers, such as bounds.
    size_t digest;
    at::Tensor values;
  };

  bool TakesRows(const OperatorCall& op) const;
  // These return whether they could.
  bool DropNothing(const OperatorCall& op, const Tensors& results) const;
  bool Record(const OperatorCall& op, const at::Tensor& result);
  bool Repeat(const OperatorCall& op, const at::Tensor& result);

  const RowWatch& watch_;
  // The latest tensor that was made like one with rows, as dropout's mask is.
  at::Tensor blank_;
  bool is_erratic_ = false;
  double tolerance_ = 1e-6;
  // Both are 0 in the first forward.
  int64_t rows_ = 0;
  int64_t all_rows_ = 0;
  // Those that the second has yet to repeat.
  std::deque<Draw> draws_;
  int64_t elements_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_CALM_H_
