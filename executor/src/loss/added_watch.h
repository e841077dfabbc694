// Tells from a stage's operators whether a loss that it adds is a mean over the
// rows. An evaluation has no graph to show that, and no graph shows a count or
// a guard.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_ADDED_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_ADDED_WATCH_H_

#include <vector>

#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/operator_tap.h"
#include "pipeloom/executor/batch.h"

namespace pipeloom::internal {

// It sees this thread's operators until it is destroyed.
class AddedWatch {
 public:
  AddedWatch(const Tensors& inputs, const Batch& batch);

  // Whether `loss` is divided or switched by a count, or stands behind a guard.
  // Without a graph, also whether it takes the batch in any other way than
  // through means over rows.
  bool Doubts(const at::Tensor& loss);
  // Whether it has been asked about a loss of the batch.
  bool has_judged() const { return has_judged_; }

 private:
  friend class OperatorTap<AddedWatch>;
  struct Facts {
    bool takes_weights = false;
    bool takes_data = false;
    bool is_behind_layer = false;
    // A gradient would lead from it to rows, and through no mean over them.
    bool takes_rows = false;
    // Since the last layer, some of those have been picked or summed.
    bool is_uneven = false;
    // It has no gradient, and rows have been joined in it.
    bool is_statistic = false;
    // One of the batch's own has divided it, or its yes or no has scaled it.
    bool is_counted = false;
  };

  static bool LooksInto(const OperatorCall& op) { return !op.IsAten(); }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);
  Facts FactsOf(const at::Tensor& tensor) const;
  Facts Follow(const OperatorCall& op, const at::Tensor& result) const;

  ByTensor<Facts> facts_;
  bool has_judged_ = false;
  // Since the last product, the host has branched on the batch's own tensors.
  bool has_guard_ = false;
  OperatorTap<AddedWatch> tap_{*this};
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_ADDED_WATCH_H_
