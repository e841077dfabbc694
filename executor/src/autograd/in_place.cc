#include "executor/src/autograd/in_place.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "executor/src/run/layout.h"
#include "executor/src/torch_versions.h"

namespace pipeloom::internal {
namespace {

namespace derivatives = torch::autograd::generated;
using torch::autograd::AccumulateGrad;
using torch::autograd::Node;
using torch::autograd::SavedVariable;

constexpr int64_t kLeastInPlace = 1 << 18;

bool IsPlain(const at::Tensor& tensor) {
  return !IsSubclass(tensor) && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

bool IsLarge(const AccumulateGrad* leaf) {
  return IsPlain(leaf->variable) && leaf->variable.numel() >= kLeastInPlace;
}

// Undefined unless `target` is a weight's, and `node` may stand in for it.
at::Tensor WeightAt(Node* target, Node& node) {
  auto* const leaf = dynamic_cast<AccumulateGrad*>(target);
  if (leaf == nullptr || !IsLarge(leaf) || HasHooks(*leaf) ||
      leaf->tensor_post_acc_grad_hooks() != nullptr)
    return {};
  const at::Tensor& weight = leaf->variable;
  const at::Tensor& sum = weight.grad();
  if (!weight.requires_grad() || !weight.is_floating_point() ||
      !weight.is_contiguous() || weight.grad_dtype() != weight.scalar_type() ||
      (sum.defined() && !(IsPlain(sum) && sum.is_contiguous() &&
                          sum.scalar_type() == weight.scalar_type())))
    return {};
  if (weight.is_cpu()) return weight;
  const c10::Stream current =
      c10::impl::VirtualGuardImpl(weight.device().type())
          .getStream(weight.device());
  return node.stream() == current && leaf->stream() == current ? weight
                                                               : at::Tensor();
}

// Takes the work for a weight from a node.
class Accumulation final : public torch::autograd::FunctionPreHook {
 public:
  using Add = std::function<void(at::Tensor& sum, const at::Tensor& gradient,
                                 const at::Tensor& saved)>;

  static void Attach(Node& node, uint32_t edge, const at::Tensor& weight,
                     SavedVariable& saved, Add add) {
    node.next_edges()[edge] = {};
    node.add_pre_hook(
        std::make_unique<Accumulation>(weight, saved, std::move(add)));
  }

  Accumulation(const at::Tensor& weight, SavedVariable& saved, Add add)
      : weight_(weight),
        is_fresh_(!weight.grad().defined()),
        saved_(saved),
        add_(std::move(add)) {}

  Tensors operator()(const Tensors& gradients) override {
    if (!gradients[0].defined()) return gradients;
    // A checkpoint lets it be unpacked only once.
    const at::Tensor saved = std::exchange(saved_, SavedVariable()).unpack();
    TORCH_CHECK(saved.defined(), torch::autograd::ERR_BACKWARD_TWICE);
    if (is_fresh_) OwnGradient(weight_);
    add_(weight_.mutable_grad(), gradients[0], saved);
    return gradients;
  }

 private:
  const at::Tensor weight_;
  const bool is_fresh_;
  SavedVariable& saved_;
  Add add_;
};

// For the product of `input` and the weight at `edge`, or its transpose.
void AttachToProduct(Node& node, uint32_t edge, SavedVariable& input) {
  Node* target = node.next_edge(edge).function.get();
  const bool transposed = target != nullptr &&
                          typeid(*target) == typeid(derivatives::TBackward0) &&
                          !HasHooks(*target);
  if (transposed) target = target->next_edge(0).function.get();
  const at::Tensor weight = WeightAt(target, node);
  if (!weight.defined()) return;
  Accumulation::Attach(
      node, edge, weight, input,
      [=](at::Tensor& sum, const at::Tensor& gradient, const at::Tensor& rows) {
        const at::Tensor left = (transposed ? gradient : rows).t();
        const at::Tensor& right = transposed ? rows : gradient;
        if (!sum.defined()) {
          sum = left.mm(right);
        } else if (IsPlain(sum) && IsPlain(left) && IsPlain(right)) {
          sum.addmm_(left, right);
        } else {
          sum = left.mm(right) + sum;
        }
      });
}

// On an accelerator rows would add up in no fixed order.
void AttachToEmbedding(derivatives::EmbeddingBackward0& node) {
  const at::Tensor weight = WeightAt(node.next_edge(0).function.get(), node);
  if (!weight.defined() || !weight.is_cpu() || node.sparse ||
      node.scale_grad_by_freq)
    return;
  Accumulation::Attach(
      node, 0, weight, node.indices_,
      [weight, padding = node.padding_idx.expect_int()](
          at::Tensor& sum, const at::Tensor& gradient,
          const at::Tensor& indices) {
        if (!sum.defined()) sum = at::zeros_like(weight);
        if (sum.is_sparse()) sum = sum.to_dense();
        const at::Tensor rows = indices.reshape(-1);
        at::Tensor values = gradient.reshape({rows.numel(), weight.size(1)});
        if (padding >= 0)
          values = values.masked_fill(rows.eq(padding).unsqueeze(1), 0);
        sum.index_add_(0, rows, values);
      });
}

}  // namespace

void AccumulateInPlace(const Seeds& seeds, const GraphSurvey& survey) {
  // Foreign code may differentiate a part of the graph by itself.
  if (survey.runs_foreign_code || std::ranges::none_of(survey.leaves, IsLarge))
    return;
  // Cutting an edge may free a node that the walk has noted.
  std::vector<NodeRef<Node>> nodes;
  SurveyGraph(seeds.edges, [&](Node& node) { nodes.push_back(node.getptr()); });
  for (const NodeRef<Node>& each : nodes) {
    Node& node = *each;
    if (auto* product = dynamic_cast<derivatives::MmBackward0*>(&node)) {
      if (product->self_layout == at::kStrided)
        AttachToProduct(node, 1, product->self_);
    } else if (auto* sum = dynamic_cast<derivatives::AddmmBackward0*>(&node)) {
      if (sum->alpha.equal(1) && sum->mat1_layout == at::kStrided)
        AttachToProduct(node, 2, sum->mat1_);
    } else if (auto* rows =
                   dynamic_cast<derivatives::EmbeddingBackward0*>(&node)) {
      AttachToEmbedding(*rows);
    }
  }
}

}  // namespace pipeloom::internal
