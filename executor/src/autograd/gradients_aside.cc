#include "executor/src/autograd/gradients_aside.h"

#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/torch_versions.h"

namespace pipeloom::internal {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::Node;

// In place of a leaf's own node.
class Catcher final : public TameNode {
 public:
  explicit Catcher(const AccumulateGrad& node) : leaf(node.variable) {
    input_metadata_.push_back(node.input_metadata(0));
  }

  std::string name() const override { return "pipeloom::Catcher"; }

  const at::Tensor leaf;
  at::Tensor gradient;

 private:
  Tensors apply(Tensors&& gradients) override {
    gradient = std::move(gradients[0]);
    return {};
  }
};

// Autocast's cached casts may be older, and have saved nothing.
bool MayRunAside(Node& node, uint64_t first_node) {
  return !HasHooks(node) &&
         (node.sequence_nr() >= first_node || IsOneOf(node, {"ToCopy"})) &&
         (IsBuiltIn(node) || IsOneOf(node, {"CompiledFunction"}));
}

}  // namespace

at::Tensor GradientsAside::Of(const at::Tensor& leaf) const {
  const auto found = std::ranges::find_if(
      by_leaf, [&](const auto& each) { return each.first.is_same(leaf); });
  return found == by_leaf.end() ? at::Tensor() : found->second;
}

GradientsAside TakeGradientsAside(const at::Tensor& loss, double scale,
                                  uint64_t first_node,
                                  const std::function<void(Node&)>& visit) {
  GradientsAside result;
  if (!loss.requires_grad()) return result;
  Edge root = torch::autograd::impl::gradient_edge(loss);
  std::vector<NodeRef<Catcher>> catchers;
  // A node may be in another graph too, so its edges are put back.
  std::vector<std::pair<Edge*, Edge>> diverted;
  const auto restore = c10::make_scope_exit([&] {
    for (auto& each : diverted) *each.first = std::move(each.second);
  });
  absl::flat_hash_set<Node*> seen;
  for (std::vector<Edge*> pending = {&root}; !pending.empty();) {
    Edge* const edge = pending.back();
    pending.pop_back();
    Node* const node = edge->function.get();
    if (node == nullptr) continue;
    if (const auto* leaf = dynamic_cast<AccumulateGrad*>(node)) {
      auto known = std::ranges::find_if(catchers, [&](const auto& each) {
        return each->leaf.is_same(leaf->variable);
      });
      if (known == catchers.end())
        known = catchers.insert(known, MakeNode<Catcher>(*leaf));
      diverted.emplace_back(edge, std::exchange(*edge, Edge(*known, 0)));
    } else if (!MayRunAside(*node, first_node)) {
      result.is_whole = false;
      diverted.emplace_back(edge, std::exchange(*edge, Edge()));
    } else if (seen.insert(node).second) {
      if (visit) visit(*node);
      for (Edge& next : node->next_edges()) pending.push_back(&next);
    }
  }
  if (catchers.empty()) return result;

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      c10::autocast_dispatch_keyset);
  RunBackwardPass({{root}, {at::full_like(loss, scale)}});
  for (const NodeRef<Catcher>& catcher : catchers) {
    if (catcher->gradient.defined())
      result.by_leaf.emplace_back(catcher->leaf, std::move(catcher->gradient));
  }
  return result;
}

}  // namespace pipeloom::internal
