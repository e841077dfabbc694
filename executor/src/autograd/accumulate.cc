#include "executor/src/autograd/accumulate.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <typeinfo>
#include <utility>

namespace pipeloom::internal {
namespace {

namespace autograd = torch::autograd;
namespace generated = autograd::generated;
using autograd::AccumulateGrad;
using autograd::Edge;
using autograd::Node;
using autograd::SavedVariable;
// Tracking a transpose as a view costs more than a small product does.
using Untracked = at::AutoDispatchBelowADInplaceOrView;

// Threads that share a weight take turns at its gradient under this lock.
std::mutex& MutexOf(Node& node) {
  struct Access : Node {
    using Node::mutex_;
  };
  return node.*&Access::mutex_;
}

template <typename Type>
Type* As(Node* node) {
  return node && typeid(*node) == typeid(Type) ? static_cast<Type*>(node)
                                               : nullptr;
}

bool IsOrdinary(const at::Tensor& tensor, const at::Tensor& like) {
  return tensor.defined() && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor._is_zerotensor() &&
         !at::isTensorSubclassLike(tensor) && tensor.is_floating_point() &&
         !tensor._fw_grad(/*level=*/0).defined() &&
         tensor.dtype() == like.dtype() && tensor.device() == like.device();
}

// Calls `add` on the gradient of the weight that `edge` leads to, directly or
// through a transpose, if it has one like `gradient`. Returns what `add`
// returns, or else false.
template <typename Add>
bool AddAt(const Edge& edge, const at::Tensor& gradient, const Add& add) {
  Node* node = edge.function.get();
  const bool transposed = As<generated::TBackward0>(node) != nullptr;
  if (transposed) node = node->next_edge(0).function.get();
  AccumulateGrad* const leaf = As<AccumulateGrad>(node);
  if (leaf == nullptr) return false;
  const std::lock_guard lock(MutexOf(*leaf));
  const at::Tensor& weight = leaf->variable;
  if (!weight.requires_grad() || !weight.is_leaf()) return false;
  const at::Tensor& sum = weight.grad();
  if (!IsOrdinary(sum, gradient) || !sum.is_non_overlapping_and_dense() ||
      !add(sum, transposed)) {
    return false;
  }
  autograd::impl::bump_version(sum);
  return true;
}

// A checkpoint lets a tensor be unpacked only once, and the node will do so
// again.
at::Tensor Peek(SavedVariable& saved) {
  at::Tensor tensor = saved.unpack();
  if (tensor.defined() && saved.has_hooks())
    saved = SavedVariable(tensor.tensor_data(), /*is_output=*/false);
  return tensor;
}

// Makes edges of a node dead for a while, so that it computes nothing for them.
class DeadEdges {
 public:
  explicit DeadEdges(Node& node) : edges_(node.next_edges()) {}
  DeadEdges(const DeadEdges&) = delete;
  DeadEdges& operator=(const DeadEdges&) = delete;
  ~DeadEdges() {
    for (size_t i = 0; i < edges_.size(); ++i) {
      if (kept_[i].is_valid()) edges_[i] = std::move(kept_[i]);
    }
  }

  void Add(uint32_t edge) { std::swap(kept_[edge], edges_[edge]); }
  bool all() const { return std::ranges::none_of(edges_, &Edge::is_valid); }

 private:
  autograd::edge_list& edges_;
  std::array<Edge, 3> kept_;
};

// `node` stands for `alpha * left * right`. If it has a third edge, that comes
// first and leads to a term with the factor `beta`.
Tensors RunProduct(Node& node, SavedVariable& left, SavedVariable& right,
                   const at::Scalar& alpha, const at::Scalar& beta,
                   Tensors gradients) {
  const at::Tensor& gradient = gradients[0];
  if (!IsOrdinary(gradient, gradient)) return node(std::move(gradients));
  const uint32_t first_factor = node.num_outputs() - 2;
  DeadEdges served(node);
  for (uint32_t i = 0; i < 2; ++i) {
    const auto add = [&](const at::Tensor& sum, bool transposed) {
      const at::Tensor other = Peek(i == 0 ? right : left);
      if (!IsOrdinary(other, gradient)) return false;
      const Untracked untracked;
      if (i == 0) {
        transposed ? sum.addmm_(other, gradient.t(), 1, alpha)
                   : sum.addmm_(gradient, other.t(), 1, alpha);
      } else {
        transposed ? sum.addmm_(gradient.t(), other, 1, alpha)
                   : sum.addmm_(other.t(), gradient, 1, alpha);
      }
      return true;
    };
    if (AddAt(node.next_edge(first_factor + i), gradient, add))
      served.Add(first_factor + i);
  }
  const auto add_bias = [&](const at::Tensor& sum, bool /*transposed*/) {
    if (sum.dim() != 1 || sum.size(0) != gradient.size(1)) return false;
    const Untracked untracked;
    sum.add_(gradient.sum(0), beta);
    return true;
  };
  if (first_factor > 0 && AddAt(node.next_edge(0), gradient, add_bias))
    served.Add(0);
  if (served.all()) return Tensors(node.num_outputs());
  return node(std::move(gradients));
}

Tensors RunEmbedding(generated::EmbeddingBackward0& node, Tensors gradients) {
  const at::Tensor& gradient = gradients[0];
  const auto add = [&](const at::Tensor& sum, bool transposed) {
    // On a GPU, index_add_ sums in no fixed order. In a short type, it would
    // round the large sum once for every token.
    if (transposed || node.sparse || node.scale_grad_by_freq ||
        node.padding_idx >= 0 || !sum.is_cpu() || sum.element_size() < 4) {
      return false;
    }
    const at::Tensor rows = node.indices_.unpack();
    sum.index_add_(0, rows.flatten(),
                   gradient.reshape({rows.numel(), sum.size(1)}));
    return true;
  };
  if (IsOrdinary(gradient, gradient) && AddAt(node.next_edge(0), gradient, add))
    return {at::Tensor()};
  return node(std::move(gradients));
}

}  // namespace

Tensors RunAndAccumulate(Node& node, Tensors gradients) {
  if (auto* addmm = As<generated::AddmmBackward0>(&node)) {
    return RunProduct(node, addmm->mat1_, addmm->mat2_, addmm->alpha,
                      addmm->beta, std::move(gradients));
  }
  if (auto* mm = As<generated::MmBackward0>(&node))
    return RunProduct(node, mm->self_, mm->mat2_, 1, 0, std::move(gradients));
  if (auto* embedding = As<generated::EmbeddingBackward0>(&node))
    return RunEmbedding(*embedding, std::move(gradients));
  return node(std::move(gradients));
}

}  // namespace pipeloom::internal
