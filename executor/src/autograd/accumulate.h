// Adds to a weight's gradient where it lies.
//
// For each microbatch, autograd computes a weight's gradient into new memory
// and then adds that to the sum. A matrix product can add as it multiplies,
// which saves that memory and three passes over it; an embedding need touch
// only the rows that it looked up.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_ACCUMULATE_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_ACCUMULATE_H_

#include <torch/csrc/autograd/function.h>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// Returns `node(gradients)`, with an undefined tensor in place of each result
// that has been added to a weight's gradient already.
//
// No hook may be waiting for those results, and all that `node` leads to must
// be on the current stream.
Tensors RunAndAccumulate(torch::autograd::Node& node, Tensors gradients);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_ACCUMULATE_H_
