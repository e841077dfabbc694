#include "executor/src/autograd/backward_pass.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "executor/src/autograd/in_place.h"
#include "executor/src/autograd/running.h"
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

}  // namespace

// By the mangled name, which unlike Node::name() takes no allocation.
bool IsBuiltIn(const Node& node) {
  return std::string_view(typeid(node).name())
      .starts_with("N5torch8autograd9generated");
}

bool IsCustom(const Node& node) {
  return !IsBuiltIn(node) && dynamic_cast<const TameNode*>(&node) == nullptr;
}

bool IsOneOf(const Node& node, std::initializer_list<std::string_view> kinds) {
  const std::string name = node.name();
  return std::ranges::count(kinds, std::string_view(name).substr(
                                       0, name.rfind("Backward"))) > 0;
}

bool HasHooks(Node& node) {
  const auto is_tame = [](const auto& hook) {
    return dynamic_cast<TameHook*>(hook.get()) != nullptr;
  };
  return !node.pre_hooks().empty() ||
         !std::ranges::all_of(node.post_hooks(), is_tame) ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

GraphSurvey SurveyGraph(const autograd::edge_list& edges,
                        const std::function<void(Node&)>& visit) {
  GraphSurvey survey;
  absl::flat_hash_set<const Node*> seen(28);
  c10::SmallVector<const autograd::edge_list*, 16> pending = {&edges};
  while (!pending.empty()) {
    for (const Edge& edge : *pending.pop_back_val()) {
      Node* node = edge.function.get();
      if (node == nullptr || !seen.insert(node).second) continue;
      if (node->num_outputs() == 0 &&
          typeid(*node) == typeid(autograd::AccumulateGrad)) {
        survey.leaves.push_back(static_cast<autograd::AccumulateGrad*>(node));
        continue;
      }
      survey.runs_foreign_code =
          survey.runs_foreign_code || IsCustom(*node) || HasHooks(*node);
      if (visit) visit(*node);
      pending.push_back(&node->next_edges());
    }
  }
  return survey;
}

autograd::edge_list EdgesOf(const Tensors& outputs) {
  autograd::edge_list edges;
  for (const at::Tensor& output : outputs) {
    if (output.defined() && output.grad_fn())
      edges.push_back(autograd::impl::gradient_edge(output));
  }
  return edges;
}

void ForEachUseOfALeaf(const Tensors& outputs,
                       const std::function<void(const at::Tensor&)>& visit) {
  using torch::autograd::Node;
  const auto is_cast = [](const Node& node) {
    return node.name() == "ToCopyBackward0";
  };
  SurveyGraph(EdgesOf(outputs), [&](Node& node) {
    if (is_cast(node)) return;
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      Node* operand = edge.function.get();
      if (operand != nullptr && is_cast(*operand))
        operand = operand->next_edge(0).function.get();
      if (auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(operand))
        visit(leaf->variable);
    }
  });
}

void Announce(autograd::AccumulateGrad& leaf) {
  const Running* running = Running::Current();
  if (running == nullptr || running->leaves == nullptr) return;
  running->leaves->Reach(leaf.variable,
                         leaf.tensor_post_acc_grad_hooks() != nullptr ||
                             !leaf.post_hooks().empty());
}

bool SharesMemory(const at::Tensor& tensor) {
  if (tensor.use_count() > 1 || !tensor.has_storage()) return true;
  if (!tensor.is_view()) return tensor.storage().use_count() > 1;
  return tensor.storage().use_count() > 2 || tensor._base().use_count() > 1;
}

void OwnGradient(const at::Tensor& weight) {
  at::Tensor& gradient = weight.mutable_grad();
  // What autograd adopts is detached. A view is a trainer's own bucket.
  if (gradient.defined() && gradient.has_storage() && !gradient.is_view() &&
      gradient.storage().use_count() > 1) {
    gradient = gradient.clone();
  }
}

void RunBackwardPass(Seeds seeds) {
  const GraphSurvey survey = SurveyGraph(seeds.edges);
  RunBackwardPass(std::move(seeds), survey);
}

void RunBackwardPass(Seeds seeds, const GraphSurvey& survey) {
  if (seeds.edges.empty()) return;
  Tensors fresh;
  for (autograd::AccumulateGrad* leaf : survey.leaves) {
    Announce(*leaf);
    if (!leaf->variable.grad().defined()) fresh.push_back(leaf->variable);
  }
  AccumulateInPlace(seeds, survey);
  std::optional<LeafWatch> watch;
  if (survey.runs_foreign_code) watch.emplace();
  // Naming no inputs keeps the engine in the one mode that reentrant
  // checkpoints accept, and compiled regions refuse to keep their graph.
  autograd::Engine::get_default_engine().execute(
      {Edge(MakeNode<Root>(std::move(seeds)), 0)}, {Root::Trigger()},
      /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/true);
  for (const at::Tensor& weight : fresh) OwnGradient(weight);
}

}  // namespace pipeloom::internal
