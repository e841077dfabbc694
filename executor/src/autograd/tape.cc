// A node is on the input side if it leads to a watched input, and on the weight
// side if not. I runs the input side and W the weight side, so the graph has to
// be cut at every edge from the one to the other:
//
//  - A matrix product or a convolution with a weight runs twice, each time with
//    only one side's edges, since it computes a gradient only for a live edge.
//  - Any other node runs whole in I, and its weight gradients wait for W. Those
//    of the built-in ones are cheap, and smaller than what it takes to compute
//    them later; a custom function cannot be split at all. Our backend for
//    torch.compile makes a region two nodes, one on each side.
//  - Under a checkpoint, a weight-side node that has saved something runs in I
//    too, since unpacking that in W would recompute the region again.
//
// Only input-side nodes are edited. They belong to one microbatch, whereas a
// weight-side node, such as a cast that autocast has cached, may be shared.

#include "pipeloom/executor/tape.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/autograd/saved_variables.h"
#include "executor/src/torch_versions.h"

namespace pipeloom {
namespace internal {

using NodePtr = NodeRef<torch::autograd::Node>;

// Collects the gradients that reach it.
class Sink : public TameNode {
 public:
  // In place of `node`: with its shapes and dtypes, to which the engine reduces
  // and casts gradients, its streams and its turn.
  // With `copies` it keeps no gradient that another node could edit.
  Sink(const Node& node, bool copies)
      : TameNode(node.sequence_nr()), copies_(copies) {
    for (uint32_t i = 0; i < node.num_inputs(); ++i) {
      input_metadata_.push_back(node.input_metadata(i));
    }
  }

  std::string name() const override { return "pipeloom::Sink"; }

  bool has_gradients() const { return !gradients_.empty(); }

  // Returns undefined if none has come.
  at::Tensor Take(uint32_t input) {
    return input < gradients_.size() ? std::move(gradients_[input])
                                     : at::Tensor();
  }

 protected:
  Sink() = default;

  void Protect(Tensors& gradients) const {
    for (at::Tensor& gradient : gradients) {
      if (copies_ && gradient.defined() && SharesMemory(gradient))
        gradient = gradient.clone();
    }
  }

  Tensors apply(Tensors&& gradients) override {
    Protect(gradients);
    return Keep(std::move(gradients));
  }

  Tensors Keep(Tensors gradients) {
    if (gradients_.empty()) {
      gradients_ = std::move(gradients);
      return {};
    }
    // A reentrant backward may come by more than once.
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      at::Tensor& sum = gradients_[i];
      sum = sum.defined() ? sum + gradients[i] : gradients[i];
    }
    return {};
  }

 private:
  const bool copies_ = false;
  Tensors gradients_;
};

constexpr char kCachedTensor[] =
    "the backward reached a tensor that was cached from another stage or "
    "microbatch, whose own backward cannot take this gradient; return it from "
    "the stage that has it, over a skip connection if need be";

// The grad_fn of a watched input.
class InputSink final : public Sink {
 public:
  explicit InputSink(const at::Tensor& tensor) { add_input_metadata(tensor); }

  at::Tensor Close() {
    closed_ = true;
    return Take(0);
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(!closed_ || !gradients[0].defined(), kCachedTensor,
                ". A function that runs a backward of its own must take a "
                "stage's input as an argument");
    return Keep(std::move(gradients));
  }

  bool closed_ = false;
};

}  // namespace internal

namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;
using internal::InputSink;
using internal::MakeNode;
using internal::NodePtr;
using internal::NodeRef;
using internal::RunBackwardPass;
using internal::Seeds;
using internal::Sink;

// The two factors that a node has saved.
struct Product {
  autograd::SavedVariable* factors[2];
  // The edge of the first factor. That of the second follows it.
  uint32_t first_edge;
  // True if a factor's gradient needs that factor too, not just the other.
  bool needs_both;
};

std::optional<Product> AsProduct(Node& node) {
  namespace g = autograd::generated;
  const std::type_info& type = typeid(node);
#define PIPELOOM_PRODUCT(Type, first, second, first_edge, needs_both)      \
  if (type == typeid(g::Type)) {                                           \
    auto& typed = static_cast<g::Type&>(node);                             \
    return Product{{&typed.first, &typed.second}, first_edge, needs_both}; \
  }
  PIPELOOM_PRODUCT(AddmmBackward0, mat1_, mat2_, 1, false)
  PIPELOOM_PRODUCT(MmBackward0, self_, mat2_, 0, false)
  PIPELOOM_PRODUCT(BmmBackward0, self_, mat2_, 0, false)
  PIPELOOM_PRODUCT(BaddbmmBackward0, batch1_, batch2_, 1, false)
  PIPELOOM_PRODUCT(MvBackward0, self_, vec_, 0, false)
  PIPELOOM_PRODUCT(AddmvBackward0, mat_, vec_, 1, false)
  PIPELOOM_PRODUCT(GroupedMmBackward0, self_, mat2_, 0, true)
  PIPELOOM_PRODUCT(ConvolutionBackward0, input_, weight_, 0, true)
  PIPELOOM_PRODUCT(ConvolutionOverrideableBackward0, input_, weight_, 0, true)
  PIPELOOM_PRODUCT(LinearBackward0, input_, weight_, 0, true)
  PIPELOOM_PRODUCT(MatmulBackward0, self_, other_, 0, true)
#undef PIPELOOM_PRODUCT
  return std::nullopt;
}

bool HasPackedFactor(Node& node) {
  const std::optional<Product> product = AsProduct(node);
  return product &&
         (product->factors[0]->has_hooks() || product->factors[1]->has_hooks());
}

bool MayUnpack(Node& node) {
  bool packed = false;
  return node.num_outputs() > 0 &&
         (!internal::ForEachSaved(node,
                                  [&](autograd::SavedVariable& saved, Node&) {
                                    packed |= saved.has_hooks();
                                  }) ||
          packed);
}

// Runs the input side of a product in I, and keeps its gradient for W. The
// engine never sees the product itself in I, so it does not release it.
class InputHalf final : public Sink {
 public:
  // `input_edges` are the product's, which is left with the weight side's.
  InputHalf(NodePtr node, const Product& product,
            autograd::edge_list input_edges, bool copies)
      : Sink(*node, copies), node_(std::move(node)), product_(product) {
    next_edges_ = std::move(input_edges);
    // Hooks fire here, and W takes the gradient that they return.
    pre_hooks_.swap(node_->pre_hooks());
    tensor_pre_hooks_.swap(node_->tensor_pre_hooks());
    retains_grad_hooks_.swap(node_->retains_grad_hooks());
  }

  std::string name() const override {
    return node_ ? node_->name() : Sink::name();
  }

  void Forget() { node_.reset(); }

 private:
  bool WeightNeeds(int factor) const {
    return product_.needs_both ||
           node_->should_compute_output(product_.first_edge + 1 - factor);
  }

  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(node_, "this graph's backward has already run");
    // Saves anew what W needs, without the graph behind it and without the
    // hooks of a checkpoint, which would recompute it a second time. Nor may
    // the caller's hooks pack it again.
    for (int i = 0; i < 2; ++i) {
      if (!WeightNeeds(i)) continue;
      const at::Tensor factor = product_.factors[i]->unpack();
      if (!factor.defined()) continue;
      const bool traced = at::SavedTensorDefaultHooks::set_tracing(true);
      const auto restore = c10::make_scope_exit(
          [traced] { at::SavedTensorDefaultHooks::set_tracing(traced); });
      *product_.factors[i] =
          autograd::SavedVariable(factor.tensor_data(), /*is_output=*/false);
    }
    Protect(gradients);
    Keep(gradients);

    Tensors result;
    {
      next_edges_.swap(node_->next_edges());
      const auto swap_back = c10::make_scope_exit(
          [this] { next_edges_.swap(node_->next_edges()); });
      result = (*node_)(std::move(gradients));
    }
    for (int i = 0; i < 2; ++i) {
      if (!WeightNeeds(i)) *product_.factors[i] = autograd::SavedVariable();
    }
    return result;
  }

  NodePtr node_;
  Product product_;
};

using Sinks = c10::SmallVector<NodeRef<InputSink>, 2>;

// Points one edge of `node` elsewhere.
void Redirect(Node& node, uint32_t edge, NodePtr target) {
  // The node of an in-place edit of a view wraps another, and insists that the
  // two agree on every edge but the first.
  if (edge > 0 && typeid(node) == typeid(autograd::CopySlices)) {
    const NodePtr& inner = static_cast<autograd::CopySlices&>(node).fn;
    if (inner) inner->next_edges()[edge].function = target;
  }
  node.next_edges()[edge].function = std::move(target);
}

// Walks a graph once, and cuts it in two.
class Walk {
 public:
  struct Terms {
    // Nodes with a smaller sequence number are older than the tape.
    uint64_t first_node = 0;
    bool runs_foreign_code = false;
    // Some saved tensors went through hooks, as under a checkpoint.
    bool packed = false;
  };

  Walk(const Sinks& inputs, Terms terms)
      : terms_(terms), visits_(kTypicalNodes) {
    for (const auto& input : inputs) {
      if (input) visits_[input.get()].input_side = true;
    }
  }

  // Visits all that `root` leads to. Returns true if it is on the input side,
  // and then points it at the node that I has to run.
  bool From(Edge& root) {
    // With no input to reach, as on the first stage, all is left to W.
    if (visits_.empty()) return false;
    Enter(root.function);
    while (!stack_.empty()) {
      Frame& frame = stack_.back();
      const autograd::edge_list& edges = (*frame.node)->next_edges();
      if (frame.next_edge < edges.size()) {
        Enter(edges[frame.next_edge++].function);
      } else {
        Leave(*frame.node);
        stack_.pop_back();
      }
    }
    const Visit& visit = visits_[root.function.get()];
    if (visit.input_side && visit.stand_in) {
      root.function = visit.stand_in->getptr();
    }
    return visit.input_side;
  }

  // After I, adds what it has left for W.
  void TakeDeferred(Seeds& seeds) {
    seeds.edges.reserve(seeds.edges.size() + cuts_.size());
    seeds.gradients.reserve(seeds.edges.capacity());
    for (Cut& cut : cuts_) {
      for (uint32_t i = 0; i < cut.node->num_inputs(); ++i) {
        seeds.Add({cut.node, i}, cut.stand_in->Take(i));
      }
      if (cut.half) cut.half->Forget();
    }
  }

 private:
  static constexpr size_t kTypicalNodes = 28;

  struct Visit {
    bool input_side = false;
    // It leads to an input of another tape.
    bool borrowed = false;
    // What the input side's edges to this node point at instead, if anything.
    Sink* stand_in = nullptr;
  };
  struct Frame {
    const NodePtr* node;
    uint32_t next_edge;
  };
  // W runs `node` on the gradients that `stand_in` got in I.
  struct Cut {
    NodePtr node;
    NodeRef<Sink> stand_in;
    InputHalf* half = nullptr;
  };

  void Enter(const NodePtr& node) {
    if (!node) return;
    const auto [visit, is_new] = visits_.try_emplace(node.get());
    if (!is_new) return;
    if (node->num_outputs() > 0) {
      stack_.push_back({&node, 0});
    } else if (typeid(*node) == typeid(InputSink)) {
      visit->second = {.input_side = true, .borrowed = true};
    }
  }

  // Called once all that `node` leads to has been left.
  void Leave(const NodePtr& node) {
    autograd::edge_list& edges = node->next_edges();
    // Null for a dead edge. The map does not grow in here.
    c10::SmallVector<Visit*, 4> targets;
    bool input_side = false;
    bool weight_side = false;
    bool borrowed = false;
    for (const Edge& edge : edges) {
      Visit* target = nullptr;
      if (edge.is_valid()) {
        target = &visits_.find(edge.function.get())->second;
        (target->input_side ? input_side : weight_side) = true;
        borrowed |= target->borrowed;
      }
      targets.push_back(target);
    }
    if (!input_side && !(terms_.packed && MayUnpack(*node))) return;
    // Editing such a node would spoil the other tape's own backward.
    TORCH_CHECK(!borrowed || node->sequence_nr() >= terms_.first_node,
                internal::kCachedTensor);
    Visit& visit = visits_.find(node.get())->second;
    visit.input_side = true;
    visit.borrowed = borrowed;

    // A post hook expects all of a node's gradients at once.
    std::optional<Product> product;
    if (input_side && weight_side && node->post_hooks().empty())
      product = AsProduct(*node);
    const auto is_weight = [&](uint32_t edge) {
      return targets[edge] && !targets[edge]->input_side;
    };
    const bool split = product && (is_weight(product->first_edge) ||
                                   is_weight(product->first_edge + 1));

    autograd::edge_list input_edges(split ? edges.size() : 0);
    for (uint32_t i = 0; i < edges.size(); ++i) {
      if (!targets[i] || (split && is_weight(i))) continue;
      Sink*& stand_in = targets[i]->stand_in;
      if (is_weight(i) && !stand_in) {
        const NodePtr& target = edges[i].function;
        cuts_.push_back(
            {target, MakeNode<Sink>(*target, terms_.runs_foreign_code)});
        stand_in = cuts_.back().stand_in.get();
      }
      if (stand_in) Redirect(*node, i, stand_in->getptr());
      if (split) input_edges[i] = std::exchange(edges[i], Edge());
    }
    if (split) {
      auto half = MakeNode<InputHalf>(node, *product, std::move(input_edges),
                                      terms_.runs_foreign_code);
      visit.stand_in = half.get();
      cuts_.push_back({node, half, half.get()});
    }
  }

  const Terms terms_;
  absl::flat_hash_map<const Node*, Visit> visits_;
  c10::SmallVector<Frame, 32> stack_;
  c10::SmallVector<Cut, 8> cuts_;
};

}  // namespace

struct Tape::State {
  enum class Phase { kRecording, kWeightPending, kDone };

  // Pairs the outputs with their gradients, and lets go of the graph.
  Seeds Start(Tensors gradients) {
    TORCH_CHECK(phase == Phase::kRecording,
                "this tape's backward has already run");
    TORCH_CHECK(gradients.size() == outputs.size(), "got ", gradients.size(),
                " gradients for ", outputs.size(), " outputs");
    phase = Phase::kDone;
    Seeds seeds{std::move(outputs), std::move(gradients)};
    seeds.Filter([](const Edge& edge, const at::Tensor& gradient) {
      return edge.is_valid() && gradient.defined();
    });
    return seeds;
  }

  Tensors TakeInputGradients() {
    Tensors gradients(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]) gradients[i] = inputs[i]->Close();
    }
    return gradients;
  }

  ~State() {
    for (const auto& input : inputs) {
      if (input) input->Close();
    }
  }

  const uint64_t first_node = at::sequence_number::peek();
  Phase phase = Phase::kRecording;
  // Null for an input that cannot have a gradient.
  Sinks inputs;
  autograd::edge_list outputs;
  // What I leaves for W.
  Seeds deferred;
};

Tape::Tape() : state_(std::make_unique<State>()) {}
Tape::Tape(Tape&&) noexcept = default;
Tape& Tape::operator=(Tape&&) noexcept = default;
Tape::~Tape() = default;

at::Tensor Tape::Watch(const at::Tensor& input) {
  state_->inputs.emplace_back();
  if (!input.defined()) return input;
  // It shares the version counter, so an in-place edit of something that the
  // stage before has saved is still caught.
  at::Tensor alias = input.tensor_data();
  if (autograd::isDifferentiableType(alias.scalar_type())) {
    state_->inputs.back() = MakeNode<InputSink>(alias);
    autograd::impl::set_gradient_edge(alias, {state_->inputs.back(), 0});
  }
  return alias;
}

void Tape::SetOutputs(const Tensors& outputs) {
  state_->outputs.assign(outputs.size(), Edge());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined() && outputs[i].requires_grad()) {
      state_->outputs[i] = autograd::impl::gradient_edge(outputs[i]);
    }
  }
}

bool Tape::HasInputGradients() const {
  return std::ranges::any_of(state_->inputs, [](const auto& sink) {
    return sink && sink->has_gradients();
  });
}

void Tape::ForEachNode(const std::function<void(Node&)>& visit) const {
  internal::SurveyGraph(state_->outputs, [&](Node& node) {
    if (node.sequence_nr() >= state_->first_node) visit(node);
  });
}

Tensors Tape::Backward(Tensors output_gradients) {
  RunBackwardPass(state_->Start(std::move(output_gradients)));
  return state_->TakeInputGradients();
}

Tensors Tape::BackwardInput(Tensors output_gradients) {
  Seeds seeds = state_->Start(std::move(output_gradients));
  Seeds deferred;
  bool packed = false;
  const bool runs_foreign_code =
      !state_->inputs.empty() &&
      internal::SurveyGraph(seeds.edges, [&](Node& node) {
        packed = packed || HasPackedFactor(node);
      }).runs_foreign_code;
  Walk walk(state_->inputs, {state_->first_node, runs_foreign_code, packed});
  seeds.Filter([&](Edge& edge, at::Tensor& gradient) {
    if (walk.From(edge)) return true;
    deferred.Add(std::move(edge), std::move(gradient));
    return false;
  });
  // The walk has cut every edge to a leaf.
  RunBackwardPass(std::move(seeds), {.runs_foreign_code = runs_foreign_code});

  walk.TakeDeferred(deferred);
  state_->deferred = std::move(deferred);
  state_->phase = State::Phase::kWeightPending;
  return state_->TakeInputGradients();
}

void Tape::BackwardWeight() {
  TORCH_CHECK(state_->phase == State::Phase::kWeightPending,
              "the weight half of a backward runs once, after its input half");
  state_->phase = State::Phase::kDone;
  RunBackwardPass(std::move(state_->deferred));
}

}  // namespace pipeloom
