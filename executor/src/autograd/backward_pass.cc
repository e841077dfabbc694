#include "executor/src/autograd/backward_pass.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "executor/src/torch_versions.h"

namespace pipeloom::internal {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;

// The root of a pass. The engine's own refuses undefined gradients, and keeps
// all the others alive until the pass ends.
class Root final : public Node {
 public:
  // The engine starts a node by giving it a tensor.
  static const at::Tensor& Trigger() {
    static const auto* trigger =
        new at::Tensor(at::detail::empty_cpu({0}, at::kFloat));
    return *trigger;
  }

  explicit Root(Seeds seeds) : gradients_(std::move(seeds.gradients)) {
    next_edges_ = std::move(seeds.edges);
    add_input_metadata(Trigger());
    // Tells the engine that the gradients are ready on the current stream.
    for (const at::Tensor& gradient : gradients_) {
      if (gradient.defined() && !gradient.is_cpu()) {
        add_input_metadata(gradient);
        break;
      }
    }
  }

  std::string name() const override { return "pipeloom::Root"; }

 private:
  Tensors apply(Tensors&& /*trigger*/) override {
    return std::move(gradients_);
  }

  Tensors gradients_;
};

// The weights that `edges` lead to, and that have no gradient yet.
Tensors WeightsWithoutGradient(const autograd::edge_list& edges) {
  Tensors weights;
  absl::flat_hash_set<const Node*> seen;
  c10::SmallVector<const autograd::edge_list*, 16> pending = {&edges};
  while (!pending.empty()) {
    for (const Edge& edge : *pending.pop_back_val()) {
      Node* node = edge.function.get();
      if (node == nullptr || !seen.insert(node).second) continue;
      if (node->num_outputs() > 0) {
        pending.push_back(&node->next_edges());
      } else if (auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node)) {
        if (!leaf->variable.grad().defined()) weights.push_back(leaf->variable);
      }
    }
  }
  return weights;
}

}  // namespace

void RunBackwardPass(Seeds seeds) {
  if (seeds.edges.empty()) return;
  const Tensors fresh = WeightsWithoutGradient(seeds.edges);
  // Naming no inputs keeps the engine in the one mode that reentrant
  // checkpoints accept, and compiled regions refuse to keep their graph.
  autograd::Engine::get_default_engine().execute(
      {Edge(MakeNode<Root>(std::move(seeds)), 0)}, {Root::Trigger()},
      /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/true);

  // Autograd adopts a weight's first gradient without a copy even if that is a
  // view of another tensor, as in `x + positions.unsqueeze(0)` with one row.
  // The other may be a receive buffer or on its way to a peer, and the next
  // microbatch would add to both.
  for (const at::Tensor& weight : fresh) {
    at::Tensor& gradient = weight.mutable_grad();
    // What autograd adopts is detached. A view is a trainer's own bucket.
    if (gradient.defined() && gradient.has_storage() && !gradient.is_view() &&
        gradient.storage().use_count() > 1) {
      gradient = gradient.clone();
    }
  }
}

}  // namespace pipeloom::internal
