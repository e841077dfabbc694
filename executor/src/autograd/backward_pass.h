// One pass of autograd. With tape.cc, all that leans on autograd's internals.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_BACKWARD_PASS_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_BACKWARD_PASS_H_

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <functional>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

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

// The base of our own nodes, which neither edit a gradient nor run a backward.
class TameNode : public torch::autograd::Node {
 public:
  using Node::Node;
};

// The same for our own hooks, which HasHooks() leaves out.
struct TameHook : torch::autograd::FunctionPostHook {};

// Whether it is the derivative of one of libtorch's own operators.
bool IsBuiltIn(const torch::autograd::Node& node);
// Whether it is neither that nor one of ours.
bool IsCustom(const torch::autograd::Node& node);
// By its name, up to "Backward".
bool IsOneOf(const torch::autograd::Node& node,
             std::initializer_list<std::string_view> kinds);
// Whether it multiplies matrices, or cannot be seen into.
inline bool MayBeProduct(const torch::autograd::Node& node) {
  return !IsBuiltIn(node) ||
         IsOneOf(node, {"Addmm", "Bmm", "Convolution", "Mm"});
}
bool HasHooks(torch::autograd::Node& node);

// The number of dimensions of the tensor whose gradient goes there.
inline size_t RankAt(const torch::autograd::Edge& edge) {
  return edge.function->input_metadata(edge.input_nr)
      .shape_as_dim_vector()
      .size();
}

// Of those that have a graph.
torch::autograd::edge_list EdgesOf(const Tensors& outputs);

// What lies behind some edges.
struct GraphSurvey {
  // The edges keep these alive.
  std::vector<torch::autograd::AccumulateGrad*> leaves;
  // A custom function or a hook, which may do either.
  bool runs_foreign_code = false;
};
// Calls `visit`, if it is given, for each node that is no leaf.
GraphSurvey SurveyGraph(
    const torch::autograd::edge_list& edges,
    const std::function<void(torch::autograd::Node&)>& visit = nullptr);

// Calls `visit` once for each operation behind `outputs` that takes a leaf, or
// a cast of one, which autocast makes only once.
void ForEachUseOfALeaf(const Tensors& outputs,
                       const std::function<void(const at::Tensor&)>& visit);

// Tells the running call's observer, if there is one.
void Announce(torch::autograd::AccumulateGrad& leaf);

// Does what Tensor::backward() does, and throws what it throws. Unlike there, a
// weight's gradient never ends up sharing memory with another tensor. `survey`
// is that of the seeds.
void RunBackwardPass(Seeds seeds, const GraphSurvey& survey);
void RunBackwardPass(Seeds seeds);

// Whether writing to `tensor` could change another tensor.
bool SharesMemory(const at::Tensor& tensor);

// Autograd adopts a weight's first gradient without a copy even if that is a
// view of another tensor, as in `x + positions.unsqueeze(0)` with one row. The
// other may be in use or on its way to a peer, so this copies such a gradient.
void OwnGradient(const at::Tensor& weight);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_BACKWARD_PASS_H_
