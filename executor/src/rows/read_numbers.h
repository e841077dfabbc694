// Knows a statistic of the rows again when the host brings it back as a number,
// as in `self.scale = 1 / x.std().item()`. A forward that does so only once
// gives every microbatch the same number, so no comparison of those shows it.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_READ_NUMBERS_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_READ_NUMBERS_H_

#include <deque>
#include <memory>
#include <utility>

#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_note.h"

namespace pipeloom::internal {

// It goes by the last digits of a double, which no constant has by chance. So
// it finds a short factor times the statistic or its root, or over that, and
// the logarithm of such.
class ReadNumbers {
 public:
  void Add(double number, const RowCause& cause);
  // Null unless one of the operator's numbers is of a recent one.
  std::shared_ptr<const RowCause> CauseIn(const OperatorCall& op) const;

 private:
  std::deque<std::pair<double, std::shared_ptr<const RowCause>>> reads_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_READ_NUMBERS_H_
