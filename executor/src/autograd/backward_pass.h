// One pass of autograd. With tape.cc, all that leans on autograd's internals.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_BACKWARD_PASS_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_BACKWARD_PASS_H_

#include <torch/csrc/autograd/function.h>

#include <utility>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// Where a pass starts: a gradient, which may be undefined, for each edge.
struct Seeds {
  torch::autograd::edge_list edges;
  Tensors gradients;

  void Add(torch::autograd::Edge edge, at::Tensor gradient) {
    edges.push_back(std::move(edge));
    gradients.push_back(std::move(gradient));
  }

  // Keeps those for which `keep(edge, gradient)` holds. It may edit them.
  template <typename Keep>
  void Filter(Keep keep) {
    size_t kept = 0;
    for (size_t i = 0; i < edges.size(); ++i) {
      if (!keep(edges[i], gradients[i])) continue;
      std::swap(edges[kept], edges[i]);
      std::swap(gradients[kept++], gradients[i]);
    }
    edges.resize(kept);
    gradients.resize(kept);
  }
};

// Does what Tensor::backward() does, and throws what it throws. Unlike there, a
// weight's gradient never ends up sharing memory with another tensor.
void RunBackwardPass(Seeds seeds);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_BACKWARD_PASS_H_
