// What one call of the loss function took, gave and did.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_CALL_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_CALL_H_

#include <optional>

#include "executor/src/gradients/account.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/op_watch.h"

namespace pipeloom::internal {

struct LossCall {
  int microbatch;
  const at::Tensor& loss;
  const Tensors& outputs;
  FirstNodes first_nodes;
  // Those of the backwards that it ran by itself.
  Account::Reaches reaches;
  // Whether it has read loss_weight.
  bool has_asked;
  // There is one if a study watches.
  const std::optional<OpWatch>& watch;
  // The stage's own guard has followed the rows all the way to `outputs`.
  bool has_rows_apart;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_CALL_H_
