// Finds a table that was split with the batch, since its length happens to be
// the number of rows. Its part of one entry broadcasts, so no error shows it.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_SPLIT_TABLES_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_SPLIT_TABLES_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// It serves the forward and the loss of a microbatch of one row, under an
// OperatorTap.
class SplitTables {
 public:
  SplitTables(const Call& call, int microbatch);
  const absl::Status& status() const { return status_; }

  static bool LooksInto(const OperatorCall& op) { return !op.IsAten(); }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  bool IsPart(const at::Tensor& tensor) const;
  // Whether the whole of `part` would line up with another dimension of
  // `other` than its rows.
  bool LinesUp(const at::Tensor& part, const at::Tensor& other) const;

  const int64_t rows_;
  Tensors parts_;
  // What is made of one of those alone, and has its shape.
  ByTensor<bool> derived_;
  absl::Status status_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_SPLIT_TABLES_H_
