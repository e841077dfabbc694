// A mean that is written by hand divides by 0 in a microbatch without labels.
// Its weight is then 0 too, and its backward must give zeros and not NaN.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_EMPTY_MEAN_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_EMPTY_MEAN_H_

#include <cstdint>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// Has the products and quotients at the top of `loss`'s graph pass on 0 for 0.
// It leaves the nodes before `first_node` alone.
void KeepZeroGradients(const at::Tensor& loss, uint64_t first_node);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_EMPTY_MEAN_H_
