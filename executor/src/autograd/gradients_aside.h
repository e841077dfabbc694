// A backward that leaves no trace.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_GRADIENTS_ASIDE_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_GRADIENTS_ASIDE_H_

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

struct GradientsAside {
  // Undefined if `leaf` got none.
  at::Tensor Of(const at::Tensor& leaf) const;

  // Each leaf, and its gradient.
  std::vector<std::pair<at::Tensor, at::Tensor>> by_leaf;
  // No part of the graph was left out.
  bool is_whole = true;
};

// Returns the gradients of `scale` times `loss`, and gives them to no leaf. It
// leaves out what lies behind a node that is older than `first_node`, a hook or
// a custom function, since the trainer's code there could do anything. It calls
// `visit` for each node that it runs.
GradientsAside TakeGradientsAside(
    const at::Tensor& loss, double scale, uint64_t first_node,
    const std::function<void(torch::autograd::Node&)>& visit = nullptr);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_GRADIENTS_ASIDE_H_
