// For every node, the engine swaps all thread-local state in and out, takes
// locks and reconciles streams, which on small tensors costs more than the
// node. None of that has any effect on a plain graph: one of built-in nodes
// without hooks, all on the caller's stream. Such a graph is therefore run
// here, in the engine's own order. Any other is left to the engine.
//
// Under Python even a plain graph runs inside a node of the engine, since a
// checkpoint asks which of its passes is running, and otherwise recomputes once
// for every tensor that it has dropped.

#include "executor/src/autograd/backward_pass.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/input_buffer.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "executor/src/autograd/accumulate.h"
#include "executor/src/torch_versions.h"

namespace pipeloom::internal {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;

constexpr size_t kTypicalNodes = 28;

// libtorch's generated nodes share no base class but Node, so this goes by the
// mangled name of their namespace.
bool IsGenerated(const std::type_info& type) {
  return std::string_view(type.name())
      .starts_with("N5torch8autograd9generated");
}

bool HasHooks(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() ||
         !node.retains_grad_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() != nullptr;
}

bool IsOn(const Node& node, c10::Stream stream) {
  for (uint32_t i = 0; i < node.num_inputs(); ++i) {
    const autograd::InputMetadata& input = node.input_metadata(i);
    if (!input.was_default_constructed() && input.stream() != stream)
      return false;
  }
  return true;
}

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

  // Adds to `fresh` each weight of the graph that has no gradient yet.
  Root(Seeds seeds, Tensors& fresh) : seeds_(std::move(seeds)) {
    add_input_metadata(Trigger());
    // Tells the engine that the gradients are ready on the current stream.
    for (const at::Tensor& gradient : seeds_.gradients) {
      if (gradient.defined() && !gradient.is_cpu()) {
        add_input_metadata(gradient);
        break;
      }
    }
    plain_ = Survey(fresh) && !autograd::AnomalyMode::is_enabled();
    if (!plain_) next_edges_ = std::move(seeds_.edges);
  }

  std::string name() const override { return "pipeloom::Root"; }
  bool plain() const { return plain_; }

  void RunPlain() {
    Deliver(*this, seeds_.edges, 0, std::move(seeds_.gradients));
    while (!ready_.empty()) {
      std::pop_heap(ready_.begin(), ready_.end());
      Task& task = tasks_[ready_.pop_back_val().second];
      Node& node = *task.node;
      node.will_release_variables();
      Tensors outputs =
          RunAndAccumulate(node, std::exchange(task.gradients, {}));
      node.release_variables();
      Deliver(node, node.next_edges(), task.first_target, std::move(outputs));
    }
  }

 private:
  struct Task {
    Node* node = nullptr;
    // The edges to it that have yet to bring their gradient.
    int waiting = 0;
    // Where the tasks that its own edges lead to start in `targets_`.
    size_t first_target = 0;
    Tensors gradients;
  };

  c10::Stream caller_stream() const { return input_metadata_.back().stream(); }

  // Lists the graph's nodes. Returns whether it is plain.
  bool Survey(Tensors& fresh) {
    absl::flat_hash_map<const Node*, uint32_t> indices(kTypicalNodes);
    const auto follow = [&](const autograd::edge_list& edges) {
      for (const Edge& edge : edges) {
        if (!edge.is_valid()) continue;
        const auto [entry, is_new] =
            indices.try_emplace(edge.function.get(), tasks_.size());
        if (is_new) tasks_.push_back({edge.function.get()});
        ++tasks_[entry->second].waiting;
        targets_.push_back(entry->second);
      }
    };
    follow(seeds_.edges);
    bool plain = true;
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows.
    for (size_t i = 0; i < tasks_.size(); ++i) {
      Node& node = *tasks_[i].node;
      tasks_[i].first_target = targets_.size();
      follow(node.next_edges());
      const std::type_info& type = typeid(node);
      if (node.num_outputs() == 0 && type == typeid(autograd::AccumulateGrad)) {
        const at::Tensor& weight =
            static_cast<autograd::AccumulateGrad&>(node).variable;
        if (!weight.grad().defined()) fresh.push_back(weight);
      } else {
        plain = plain && (IsGenerated(type) || dynamic_cast<PlainNode*>(&node));
      }
      plain = plain && !HasHooks(node) && IsOn(node, caller_stream());
    }
    return plain;
  }

  Tensors apply(Tensors&& /*trigger*/) override {
    if (!plain_) return std::move(seeds_.gradients);
    RunPlain();
    return {};
  }

  void Deliver(const Node& from, const autograd::edge_list& edges,
               size_t target, Tensors gradients) {
    // This also undoes broadcasts and casts.
    autograd::validate_outputs(
        edges, gradients, [&](const std::string& problem) {
          return "Function " + from.name() + " returned an " + problem;
        });
    for (size_t i = 0; i < edges.size(); ++i) {
      if (!edges[i].is_valid()) continue;
      const uint32_t index = targets_[target++];
      Task& task = tasks_[index];
      task.gradients.resize(task.node->num_inputs());
      Add(task.gradients[edges[i].input_nr], std::move(gradients[i]),
          task.node);
      if (--task.waiting > 0) continue;
      ready_.emplace_back(task.node->sequence_nr(), index);
      std::push_heap(ready_.begin(), ready_.end());
    }
  }

  void Add(at::Tensor& sum, at::Tensor gradient, Node* node) const {
    if (!sum.defined()) {
      sum = std::move(gradient);
      return;
    }
    // The engine's buffer knows when it may add in place.
    autograd::InputBuffer buffer(1);
    buffer.add(0, std::move(sum), caller_stream(), caller_stream(), node);
    buffer.add(0, std::move(gradient), caller_stream(), caller_stream(), node);
    sum = buffer[0];
  }

  Seeds seeds_;
  bool plain_ = false;
  c10::SmallVector<Task, 12> tasks_;
  c10::SmallVector<uint32_t, 16> targets_;
  // A heap of tasks by sequence number, so the latest of the forward goes
  // first.
  c10::SmallVector<std::pair<uint64_t, uint32_t>, 8> ready_;
};

void Run(NodeRef<Root> root) {
  autograd::Engine& engine = autograd::Engine::get_default_engine();
  if (root->plain() && typeid(engine) == typeid(autograd::Engine)) {
    const c10::NoGradGuard no_grad;
    root->RunPlain();
    return;
  }
  // Naming no inputs keeps the engine in the one mode that reentrant
  // checkpoints accept, and compiled regions refuse to keep their graph.
  engine.execute({Edge(std::move(root), 0)}, {Root::Trigger()},
                 /*keep_graph=*/false, /*create_graph=*/false,
                 /*accumulate_grad=*/true);
}

}  // namespace

void RunBackwardPass(Seeds seeds) {
  if (seeds.edges.empty()) return;
  Tensors fresh;
  Run(MakeNode<Root>(std::move(seeds), fresh));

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
