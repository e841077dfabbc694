// Notices a write to some rows of a sharded weight or gradient. PyTorch gathers
// a DTensor to slice it along its shards, and the write goes to that copy.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_LOST_WRITES_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_LOST_WRITES_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/operators/operator_call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

class LostWrites {
 public:
  // The `weights` are sharded.
  LostWrites(Tensors weights, const ExecutorOptions& options)
      : weights_(std::move(weights)),
        local_part_(options.sharded.local_part),
        locate_(options.locate) {}

  // For an operator whose first operand is of a subclass.
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);
  absl::Status Verdict() const;

 private:
  using Weak =
      c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  bool IsCopy(const at::Tensor& tensor) const;
  bool HasCopied(const at::Tensor& operand, const at::Tensor& view) const;

  const Tensors weights_;
  const std::function<at::Tensor(const at::Tensor&)> local_part_;
  const std::function<std::string()> locate_;
  std::vector<Weak> copies_;
  // Of the first write that was lost.
  std::optional<std::string> place_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_LOST_WRITES_H_
