// Notices a write to some rows of a sharded weight or gradient. PyTorch gathers
// a DTensor to slice it along its shards, and the write goes to that copy.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_LOST_WRITES_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_LOST_WRITES_H_

#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/updates/flow.h"

namespace pipeloom::internal {

class LostWrites {
 public:
  // The `weights` are sharded. The `options` must outlive it.
  LostWrites(Tensors weights, const ExecutorOptions& options)
      : weights_(std::move(weights)), options_(options) {}

  // For an operator whose first operand is of a subclass.
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);
  absl::Status Verdict() const;

 private:
  bool HasCopied(const at::Tensor& operand, const at::Tensor& view) const;

  const Tensors weights_;
  const ExecutorOptions& options_;
  ByTensor<bool> copies_;
  // Of the first write that was lost.
  CodePlace place_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_LOST_WRITES_H_
