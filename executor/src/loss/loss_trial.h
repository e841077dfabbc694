// Tells a sum from a mean, for a loss function whose graph shows neither.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_

#include "absl/status/statusor.h"
#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

// `function` has just given `loss` for `outputs`, in the running forward. This
// calls it once more, with every row twice, and says whether that doubled the
// loss. The error says why it neither did that nor left the loss as it was.
absl::StatusOr<bool> DoublesWithItsRows(const LossFunction& function,
                                        const at::Tensor& loss,
                                        const Tensors& outputs);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_
