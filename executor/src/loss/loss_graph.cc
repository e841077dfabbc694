#include "executor/src/loss/loss_graph.h"

#include <ATen/core/Reduction.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

namespace nodes = torch::autograd::generated;
using torch::autograd::Edge;
using torch::autograd::Node;
using torch::autograd::SavedVariable;

template <typename Type>
Type* As(Node& node) {
  return typeid(node) == typeid(Type) ? static_cast<Type*>(&node) : nullptr;
}

bool IsOneOf(const Node& node, std::initializer_list<std::string_view> kinds) {
  const std::string name = node.name();
  return std::ranges::count(kinds, std::string_view(name).substr(
                                       0, name.rfind("Backward"))) > 0;
}

// The elements of the tensor that went in at `edge`.
double SizeAt(const Edge& edge) {
  double size = 1;
  for (const c10::SymInt& each :
       edge.function->input_metadata(edge.input_nr).shape_as_dim_vector()) {
    size *= static_cast<double>(each.maybe_as_int().value_or(1));
  }
  return size;
}

// Undefined if looking would run a hook, or a collective.
at::Tensor Saved(const SavedVariable& saved, Node& owner) {
  if (saved.has_hooks()) return {};
  const at::Tensor tensor = saved.unpack(owner.getptr());
  return IsSubclass(tensor) ? at::Tensor() : tensor;
}

bool IsNumber(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_complex() &&
         tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// Whether multiplying by `factor` may well be dividing by a count.
bool IsReciprocal(double factor) {
  const double inverse = 1 / std::abs(factor);
  return inverse > 2.5 && std::abs(inverse - std::round(inverse)) < 1e-6;
}

// The operand of a product that needs no gradient, if there is one.
at::Tensor ConstantOf(nodes::MulBackward0& product) {
  if (product.should_compute_output(0) == product.should_compute_output(1))
    return {};
  return Saved(
      product.should_compute_output(0) ? product.other_ : product.self_,
      product);
}

template <typename... Types>
std::optional<int64_t> ReductionOf(Node& node) {
  std::optional<int64_t> found;
  ((As<Types>(node) != nullptr ? found = As<Types>(node)->reduction : found),
   ...);
  return found;
}

// What lies between a term and the loss.
struct Path {
  void Divide(const at::Tensor& tensor) {
    term.factor =
        term.factor.defined() ? term.factor * tensor.detach() : tensor.detach();
    if (tensor.scalar_type() == at::kBFloat16) term.precision = 2e-2;
    if (tensor.scalar_type() == at::kHalf) term.precision = 2e-3;
  }
  void DivideByHand(double count) {
    term.count *= std::abs(count);
    term.first_divisor = std::abs(count);
  }
  void Multiply(double factor) {
    if (IsReciprocal(factor)) DivideByHand(1 / factor);
    halved |= std::abs(factor) == 0.5;
  }

  MeanTerm term;
  bool halved = false;
  // By a tensor, which may be a loss scale or the inverse of a count.
  bool multiplied = false;
  bool nonlinear = false;
  // It depends on weights alone, as a penalty on them does.
  bool constant = false;
};

class Reader {
 public:
  Reader(uint64_t first_node, const Tensors& targets)
      : first_node_(first_node), targets_(targets) {}

  void Read(Node& node, Path path) {
    if (++visited_ > kMostNodes) {
      others_ = true;
    } else if (!ReadReduction(node, path) && !ReadScaling(node, path)) {
      ReadOperands(node, std::move(path));
    }
  }

  LossShape Finish() {
    using enum LossShape::Kind;
    // Beside a mean, what we cannot read is taken for a statistic of the
    // microbatch, such as a balance loss.
    if (!shape_.means.empty()) {
      shape_.kind = sums_ ? kUnsure : kMean;
    } else if (unsure_ || sums_) {
      shape_.kind = unsure_ || others_ ? kUnsure : kSum;
    } else if (some_mean_) {
      shape_.kind = kSomeMean;
    }
    return std::move(shape_);
  }

 private:
  static constexpr int kMostNodes = 200;

  void AddMean(Path& path) {
    if (path.constant) {
      others_ = true;
    } else if (path.nonlinear) {
      unsure_ = true;
    } else {
      shape_.means.push_back(std::move(path.term));
    }
  }

  void AddSum(Node& node, Path& path) {
    if (path.constant || path.term.first_divisor) return AddMean(path);
    const bool plain = !path.nonlinear && !path.multiplied &&
                       IsUnscaled(node, node.sequence_nr() >= first_node_, 8);
    (plain ? sums_ : unsure_) = true;
    shape_.halved |= path.halved;
  }

  template <typename Type>
  bool ReadCrossEntropy(Node& node, Path& path) {
    Type* loss = As<Type>(node);
    if (loss == nullptr || loss->reduction != at::Reduction::Mean) return false;
    const at::Tensor total = Saved(loss->total_weight_, node);
    if (!total.defined()) {
      (path.nonlinear ? unsure_ : some_mean_) = true;
      return others_ = true;
    }
    path.term = {.factor = path.term.factor,
                 .over_labels = true,
                 .ignore_index = loss->ignore_index.expect_int(),
                 .class_weights = Saved(loss->weight_, node)};
    path.Divide(total);
    AddMean(path);
    return true;
  }

  bool ReadReduction(Node& node, Path& path) {
    if (ReadCrossEntropy<nodes::NllLossBackward0>(node, path) ||
        ReadCrossEntropy<nodes::NllLoss2DBackward0>(node, path)) {
      return true;
    }
    std::optional<int64_t> reduction = ReductionOf<
        nodes::MseLossBackward0, nodes::NllLossBackward0,
        nodes::NllLoss2DBackward0, nodes::BinaryCrossEntropyBackward0,
        nodes::BinaryCrossEntropyWithLogitsBackward0,
        nodes::SmoothL1LossBackward0, nodes::HuberLossBackward0,
        nodes::SoftMarginLossBackward0, nodes::MultiMarginLossBackward0,
        nodes::MultilabelMarginLossBackward0>(node);
    const auto operand =
        std::ranges::find_if(node.next_edges(), &Edge::is_valid);
    if (operand == node.next_edges().end()) return false;
    if (!reduction && !operand->function->input_metadata(operand->input_nr)
                           .shape_as_dim_vector()
                           .empty()) {
      if (IsOneOf(node, {"Mean"})) reduction = at::Reduction::Mean;
      if (IsOneOf(node, {"Sum", "Nansum"})) reduction = at::Reduction::Sum;
    }
    if (reduction == at::Reduction::Sum) AddSum(node, path);
    if (reduction == at::Reduction::Mean) {
      path.term.count = SizeAt(*operand);
      path.term.first_divisor.reset();
      path.term.over_selection =
          IsOneOf(*operand->function, {"Index", "MaskedSelect"});
      AddMean(path);
    }
    return reduction.value_or(at::Reduction::None) != at::Reduction::None;
  }

  // A product with a constant, or a division by one.
  bool ReadScaling(Node& node, Path& path) {
    if (const auto* product = As<nodes::MulBackward1>(node)) {
      path.Multiply(product->other.toDouble());
    } else if (const auto* quotient = As<nodes::DivBackward1>(node)) {
      path.DivideByHand(quotient->other.toDouble());
    } else if (auto* product = As<nodes::MulBackward0>(node)) {
      const at::Tensor factor = ConstantOf(*product);
      if (IsNumber(factor)) path.Multiply(factor.item<double>());
      path.multiplied |= !IsNumber(factor);
    } else if (auto* quotient = As<nodes::DivBackward0>(node)) {
      const at::Tensor divisor = Saved(quotient->other_, node);
      if (node.should_compute_output(1)) {
        path.nonlinear = DependsOnBatch(*node.next_edge(1).function);
      } else if (IsNumber(divisor)) {
        path.DivideByHand(divisor.item<double>());
      } else if (divisor.defined()) {
        path.Divide(divisor.reshape({}));
        path.term.first_divisor = 0;
      } else {
        return others_ = true;
      }
    } else {
      return false;
    }
    Descend(node, path);
    return true;
  }

  void ReadOperands(Node& node, Path path) {
    const bool of_numbers = std::ranges::all_of(
        node.next_edges(),
        [](const Edge& edge) { return !edge.is_valid() || SizeAt(edge) == 1; });
    // These are how a DTensor becomes a plain tensor.
    if (of_numbers && IsOneOf(node, {"Redistribute", "_ToTorchTensor"}))
      return Descend(node, path);
    if (!of_numbers || node.num_outputs() == 0 || !IsBuiltIn(node)) {
      others_ = true;
      return;
    }
    path.nonlinear |=
        !IsOneOf(node, {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias",
                        "View", "ReshapeAlias", "Squeeze", "Unsqueeze",
                        "Select", "Mean", "Sum", "NanToNum", "Where"});
    Descend(node, path);
  }

  void Descend(Node& node, const Path& path) {
    c10::SmallVector<Node*, 2> operands;
    for (const Edge& edge : node.next_edges()) {
      if (edge.is_valid()) operands.push_back(edge.function.get());
    }
    const auto depends = [&](Node* each) { return DependsOnBatch(*each); };
    const bool any =
        operands.size() > 1 && std::ranges::any_of(operands, depends);
    for (Node* operand : operands) {
      Path next = path;
      next.constant |= any && !depends(operand);
      Read(*operand, std::move(next));
    }
  }

  // Whether it leads to the stage. A weight's node has the greatest number.
  bool DependsOnBatch(Node& start) const {
    absl::flat_hash_set<Node*> seen;
    for (std::vector<Node*> pending = {&start}; !pending.empty();) {
      Node* node = pending.back();
      pending.pop_back();
      if (node->sequence_nr() < first_node_) return true;
      for (const Edge& edge : node->next_edges()) {
        if (edge.is_valid() && seen.insert(edge.function.get()).second)
          pending.push_back(edge.function.get());
      }
    }
    return false;
  }

  // Whether nothing below a sum could have divided its elements by a count.
  bool IsUnscaled(Node& node, bool in_loss, int depth) const {
    if (depth == 0 || (in_loss && node.sequence_nr() < first_node_) ||
        IsOneOf(node, {"Mm", "Addmm", "Bmm", "Convolution", "LogSoftmax"})) {
      return true;
    }
    if (IsOneOf(node, {"Mean", "Div"}) ||
        ReductionOf<nodes::MseLossBackward0, nodes::NllLossBackward0>(node) ==
            at::Reduction::Mean) {
      return false;
    }
    if (auto* product = As<nodes::MulBackward0>(node)) {
      const at::Tensor factor = ConstantOf(*product);
      const auto is_factor = [&](const at::Tensor& target) {
        return Aliases(target, factor);
      };
      if (IsNumber(factor) ? IsReciprocal(factor.item<double>())
                           : factor.defined() && factor.is_floating_point() &&
                                 std::ranges::none_of(targets_, is_factor)) {
        return false;
      }
    }
    return std::ranges::all_of(node.next_edges(), [&](const Edge& edge) {
      return !edge.is_valid() || IsUnscaled(*edge.function, in_loss, depth - 1);
    });
  }

  const uint64_t first_node_;
  const Tensors& targets_;
  LossShape shape_;
  int visited_ = 0;
  // Whether there are terms that are plain sums, other sums, or neither.
  bool sums_ = false;
  bool unsure_ = false;
  bool others_ = false;
  bool some_mean_ = false;
};

}  // namespace

LossShape ReadLoss(const at::Tensor& loss, uint64_t first_node,
                   const Tensors& targets) {
  const c10::NoGradGuard no_grad;
  Reader reader(first_node, targets);
  reader.Read(*loss.grad_fn(), {});
  return reader.Finish();
}

}  // namespace pipeloom::internal
