#include "executor/src/loss/loss_graph.h"

#include <ATen/ATen.h>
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
#include "executor/src/operators/operator_call.h"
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

// The operand of a product that needs no gradient, if there is one.
at::Tensor ConstantOf(nodes::MulBackward0& product) {
  if (product.should_compute_output(0) == product.should_compute_output(1))
    return {};
  return Saved(
      product.should_compute_output(0) ? product.other_ : product.self_,
      product);
}

bool PicksByMask(Node& node) {
  const auto* index = As<nodes::IndexBackward0>(node);
  if (index == nullptr) return IsOneOf(node, {"MaskedSelect"});
  return std::ranges::any_of(index->indices_, [&](const SavedVariable& each) {
    const at::Tensor indices = Saved(each, node);
    return indices.defined() && indices.scalar_type() == at::kBool;
  });
}

template <typename... Types>
std::optional<int64_t> FieldOf(Node& node) {
  std::optional<int64_t> found;
  ((As<Types>(node) != nullptr ? found = As<Types>(node)->reduction : found),
   ...);
  return found;
}

const Edge* OperandOf(const Node& node) {
  const auto found = std::ranges::find_if(node.next_edges(), &Edge::is_valid);
  return found == node.next_edges().end() ? nullptr : &*found;
}

int64_t ReductionOf(Node& node) {
  const std::optional<int64_t> of_loss =
      FieldOf<nodes::MseLossBackward0, nodes::NllLossBackward0,
              nodes::NllLoss2DBackward0, nodes::BinaryCrossEntropyBackward0,
              nodes::BinaryCrossEntropyWithLogitsBackward0,
              nodes::SmoothL1LossBackward0, nodes::HuberLossBackward0,
              nodes::SoftMarginLossBackward0, nodes::MultiMarginLossBackward0,
              nodes::MultilabelMarginLossBackward0>(node);
  const Edge* operand = OperandOf(node);
  if (operand == nullptr) return at::Reduction::None;
  if (of_loss) return *of_loss;
  if (RankAt(*operand) == 0) return at::Reduction::None;
  if (IsOneOf(node, {"Mean"})) return at::Reduction::Mean;
  return IsOneOf(node, {"Sum", "Nansum"}) ? at::Reduction::Sum
                                          : at::Reduction::None;
}

bool TakesInRows(const std::optional<std::vector<int64_t>>& dims, Node& node) {
  const auto rank = std::max<int64_t>(1, RankAt(node.next_edge(0)));
  return !dims || dims->empty() ||
         std::ranges::any_of(*dims, [&](int64_t d) { return d % rank == 0; });
}

// Whether a reduction takes in the first dimension.
bool JoinsRows(Node& node) {
  const auto* sum = As<nodes::SumBackward1>(node);
  const auto* mean = As<nodes::MeanBackward1>(node);
  if (sum == nullptr && mean == nullptr) return true;
  return TakesInRows(sum != nullptr ? sum->dim.list : mean->dim.list, node);
}

template <typename... Types>
std::optional<int64_t> DimensionOf(Node& node) {
  std::optional<int64_t> found;
  ((As<Types>(node) != nullptr ? found = As<Types>(node)->dim : found), ...);
  return found;
}

// As in `torch.stack(losses)`.
bool StacksNumbers(const Node& node) {
  return IsOneOf(node, {"Stack"}) &&
         std::ranges::all_of(node.next_edges(), [](const Edge& edge) {
           return !edge.is_valid() || RankAt(edge) == 0;
         });
}

// Whether each row of its result is known to come from one row of each operand,
// or it is a reduction.
bool KeepsRowsApart(Node& node) {
  const Edge* operand = OperandOf(node);
  if (operand == nullptr || ReductionOf(node) != at::Reduction::None)
    return true;
  if (const std::optional<int64_t> dimension =
          DimensionOf<nodes::LogSoftmaxBackward0, nodes::SoftmaxBackward0,
                      nodes::SliceBackward0, nodes::SelectBackward0,
                      nodes::GatherBackward0, nodes::SplitBackward0,
                      nodes::SplitWithSizesBackward0, nodes::UnbindBackward0,
                      nodes::CatBackward0>(node)) {
    const auto* slice = As<nodes::SliceBackward0>(node);
    return *dimension % std::max<int64_t>(1, RankAt(*operand)) != 0 ||
           RankAt(*operand) == 0 ||
           (slice != nullptr && SizeAt({node.getptr(), 0}) == SizeAt(*operand));
  }
  if (const auto* norm = As<nodes::LinalgVectorNormBackward0>(node))
    return !TakesInRows(norm->dim.list, node);
  if (const auto* total = As<nodes::LogsumexpBackward0>(node))
    return !TakesInRows(total->dim, node);
  if (node.name().starts_with("Upsample")) return true;
  // A row is spread over its own elements.
  if (IsOneOf(node, {"Expand"})) {
    const auto from = operand->function->input_metadata(operand->input_nr)
                          .shape_as_dim_vector();
    const auto to = node.input_metadata(0).shape_as_dim_vector();
    // A lone row has lost its dimension to squeeze().
    if (from.empty() && to.size() == 1 && to[0] == 1) return true;
    return from.size() == to.size() && !from.empty() && from[0] == to[0] &&
           (from.size() < 3 || from[1] == to[1]);
  }
  // Broadcasting makes pairs.
  const bool grows =
      std::ranges::all_of(node.next_edges(), [&](const Edge& edge) {
        return !edge.is_valid() || SizeAt(edge) < SizeAt({node.getptr(), 0});
      });
  return !grows && IsOneOf(node, {"Redistribute",
                                  "_ToTorchTensor",
                                  "_FromTorchTensor",
                                  "Gelu",
                                  "Silu",
                                  "Elu",
                                  "LeakyRelu",
                                  "Hardtanh",
                                  "NativeDropout",
                                  "Log1P",
                                  "Maximum",
                                  "Minimum",
                                  "Xlogy",
                                  "ClampMax",
                                  "Abs",
                                  "Add",
                                  "Alias",
                                  "BinaryCrossEntropy",
                                  "BinaryCrossEntropyWithLogits",
                                  "Clamp",
                                  "ClampMin",
                                  "Clone",
                                  "Div",
                                  "Exp",
                                  "HuberLoss",
                                  "Index",
                                  "Log",
                                  "LogSigmoid",
                                  "MaskedFill",
                                  "MaskedSelect",
                                  "Mean",
                                  "MseLoss",
                                  "Mul",
                                  "NanToNum",
                                  "Neg",
                                  "NllLoss",
                                  "NllLoss2D",
                                  "Permute",
                                  "Pow",
                                  "Relu",
                                  "ReshapeAlias",
                                  "Rsub",
                                  "Sigmoid",
                                  "SmoothL1Loss",
                                  "Softplus",
                                  "Sqrt",
                                  "Squeeze",
                                  "Sub",
                                  "Sum",
                                  "Tanh",
                                  "ToCopy",
                                  "Transpose",
                                  "T",
                                  "UnsafeView",
                                  "Unsqueeze",
                                  "View",
                                  "Where"});
}

// Whether the rows are no longer the first dimension of its result.
bool TurnsRows(Node& node) {
  if (const auto* swap = As<nodes::TransposeBackward0>(node))
    return TakesInRows(std::vector{swap->dim0, swap->dim1}, node);
  if (const auto* order = As<nodes::PermuteBackward0>(node))
    return !order->dims.empty() &&
           !TakesInRows(std::vector{order->dims[0]}, node);
  return As<nodes::TBackward0>(node) != nullptr;
}

// Whether it may be a layer that is applied to something with no gradient.
bool TakesData(const Node& node) {
  if (IsOneOf(node, {"Redistribute", "_ToTorchTensor"})) return false;
  if (!IsBuiltIn(node)) return node.num_outputs() > 0;
  return IsOneOf(node, {"Embedding", "EmbeddingBag", "Index"}) ||
         (IsOneOf(node, {"Mm", "Addmm", "Bmm", "Mv", "Convolution",
                         "NativeLayerNorm"}) &&
          !std::ranges::all_of(node.next_edges(), &Edge::is_valid));
}

template <typename Blocks, typename IsGoal>
bool Leads(Node& start, Blocks blocks, IsGoal is_goal) {
  absl::flat_hash_set<Node*> seen;
  for (std::vector<Node*> pending = {&start}; !pending.empty();) {
    Node* node = pending.back();
    pending.pop_back();
    if (is_goal(*node)) return true;
    if (blocks(*node)) continue;
    for (const Edge& edge : node->next_edges()) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second)
        pending.push_back(edge.function.get());
    }
  }
  return false;
}

// What has been done to the elements before they are reduced.
struct Below {
  bool joins_rows = false;
  // They may have been divided by a count.
  bool divided = false;
  // By one that is the same for all.
  bool divided_alike = false;
  // By a tensor that may depend on the other rows.
  bool weighted = false;
  // Indices or a mask have picked some of them.
  bool selected = false;
  bool masked = false;
};

// What lies between a term and the loss.
struct Path {
  void Divide(const at::Tensor& tensor) {
    term.factor =
        term.factor.defined() ? term.factor * tensor.detach() : tensor.detach();
    term.precision =
        std::max(term.precision, PrecisionOf(tensor.scalar_type()));
  }
  // By a number of the host's.
  void Scale(double number, bool divides, const Factors& factors) {
    const bool may_count = divides || IsReciprocal(number);
    const double count = divides ? number : 1 / number;
    const bool is_read = may_count && factors.IsCount(count);
    has_factor |= !is_read && factors.IsUnsure(number);
    if (!divides && !factors.are_constant)
      multipliers.push_back(std::abs(number));
    if (!may_count || (factors.are_constant && !is_read)) {
      scale *= divides ? 1 / number : number;
      return;
    }
    term.count *= std::abs(count);
    term.first_divisor = std::abs(count);
    term.over_selection |= is_read;
    divisor *= count;
  }

  MeanTerm term;
  std::vector<double> multipliers;
  // The products of the numbers that may be counts, and of the others.
  double divisor = 1;
  double scale = 1;
  bool has_factor = false;
  // From factors that are tensors: a loss scale, a count or its inverse.
  Doubt doubt = Doubt::kNone;
  bool nonlinear = false;
  // It depends on weights alone, as a penalty on them does.
  bool constant = false;
};

class Reader {
 public:
  Reader(FirstNodes first, const Tensors& targets, const Factors& factors)
      : first_node_(first.of_loss),
        first_of_stage_(first.of_stage),
        targets_(targets),
        factors_(factors) {}

  bool IsPlainMean(Node& root) const {
    const auto averages_rows = [&](Node& node) {
      if (ReductionOf(node) != at::Reduction::Mean || !JoinsRows(node) ||
          IsOneOf(node, {"NllLoss", "NllLoss2D"})) {
        return false;
      }
      Below below;
      Inspect(*OperandOf(node)->function, /*in_loss=*/true, 8, below);
      return !below.joins_rows && !below.selected;
    };
    return !TakesBatch(root, averages_rows);
  }

  // Of the stage's outputs, only a number may be of weights alone.
  bool DependsOnBatch(Node& start) const {
    const auto never = [](Node&) { return false; };
    const auto is_output = [&](Node& node) {
      return node.sequence_nr() < first_node_;
    };
    return Leads(start, is_output, [&](Node& node) {
      if (first_node_ == first_of_stage_)
        return TakesData(node) || node.sequence_nr() < first_node_;
      return node.sequence_nr() < first_node_ &&
             ((node.num_inputs() != 1 && !IsOneOf(node, {"Unbind"})) ||
              !node.input_metadata(0).shape_as_dim_vector().empty() ||
              TakesBatch(node, never));
    });
  }

  void Read(Node& node, Path path) {
    shape_.in_stage |= node.sequence_nr() < first_node_;
    if (path.scale == 0) return;
    is_void_ = is_void_ && IsOneOf(node, {"Add", "Mul"});
    if (++visited_ > kMostNodes) {
      unread_ = true;
    } else if (!ReadReduction(node, path) && !ReadScaling(node, path)) {
      ReadOperands(node, std::move(path));
    }
  }

  // Looks through the loss function, and into the stage as far as its last
  // layers.
  void LookForCoupling(Node& root) {
    uint64_t last_layer = 0;
    bool reduces_a_part = false;
    const auto never = [](Node&) { return false; };
    const auto ends = [&](Node& node) {
      if (node.sequence_nr() < first_of_stage_) return true;
      if (ReductionOf(node) != at::Reduction::None && !JoinsRows(node))
        reduces_a_part = true;
      if (((reduces_a_part && TurnsRows(node)) || MakesOneRow(node)) &&
          (shape_.in_stage || node.sequence_nr() >= first_node_) &&
          DependsOnBatch(node))
        Suspect(Doubt::kGrave);
      if (KeepsRowsApart(node) || StacksNumbers(node)) return false;
      // One of the terms' own weights.
      if (IsOneOf(node, {"Select", "Unbind"}) &&
          RankAt({node.getptr(), 0}) == 0 && !TakesBatch(node, never))
        return true;
      const bool in_function = node.sequence_nr() >= first_node_;
      const Product product = ReadProduct(node);
      if (product == Product::kOfLayer) {
        if (!in_function) last_layer = std::max(last_layer, node.sequence_nr());
        return !in_function;
      }
      shape_.pairs_rows |= product == Product::kOfPairs && !in_function;
      if (in_function || shape_.in_stage)
        Suspect(IsBuiltIn(node) ? Doubt::kGrave : Doubt::kSlight);
      return true;
    };
    Leads(root, ends, never);
    shape_.first_node =
        shape_.in_stage ? std::min(last_layer + 1, first_node_) : first_node_;
  }

  LossShape Finish() {
    using enum LossShape::Kind;
    shape_.is_void = is_void_;
    shape_.may_divide_by_count |= unread_;
    // Beside a sum, one over a Python number may be a sum with a factor.
    if (sums_ && !shape_.means.empty() &&
        std::ranges::all_of(shape_.means, [](const MeanTerm& term) {
          return term.first_divisor > 0 && !term.factor.defined();
        })) {
      shape_.may_divide_by_count |= std::ranges::any_of(
          shape_.means,
          [](const MeanTerm& term) { return IsReciprocal(1 / term.count); });
      shape_.means.clear();
      scaled_sums_ = true;
    }
    const bool others = unread_ || curved_ || scaled_sums_ || hidden_mean_;
    if (!shape_.means.empty()) {
      shape_.kind = sums_ ? kUnsure : kMean;
      if (hidden_mean_) Suspect(Doubt::kSlight);
      shape_.has_hidden_term = unread_ || curved_ || scaled_sums_;
      if (shape_.has_hidden_term) Suspect(Doubt::kGrave);
    } else if (curved_) {
      shape_.kind = kUnsure;
    } else if (sums_ || scaled_sums_) {
      shape_.kind = kSum;
      shape_.multipliers = std::move(sum_multipliers_);
      if (others || constants_) Suspect(Doubt::kGrave);
    } else {
      Suspect(hidden_mean_ ? Doubt::kSlight : Doubt::kGrave);
    }
    return std::move(shape_);
  }

 private:
  static constexpr int kMostNodes = 200;

  enum class Product { kOther, kOfLayer, kOfPairs };

  bool MakesOneRow(Node& node) const {
    if (factors_.rows <= 1 ||
        !IsOneOf(node, {"ReshapeAlias", "UnsafeView", "Unsqueeze", "View"}))
      return false;
    const Edge& edge = node.next_edge(0);
    const auto from =
        edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
    const auto to = node.input_metadata(0).shape_as_dim_vector();
    return to.size() > 1 && to[0] == 1 && !from.empty() &&
           from[0] == static_cast<int64_t>(factors_.rows);
  }

  Product ReadProduct(Node& node) const {
    if (IsOneOf(node, {"Convolution", "Embedding", "EmbeddingBag", "Linear",
                       "NativeLayerNorm", "NativeGroupNorm", "FusedRmsNorm",
                       "NativeBatchNorm", "CudnnBatchNorm"}))
      return Product::kOfLayer;
    if (!IsOneOf(node, {"Mm", "Addmm", "Bmm", "Mv"})) return Product::kOther;
    // A weight's cast may be older than the stage, and its quantiser anything.
    const auto is_batch = [&](const Edge& edge) {
      return edge.is_valid() &&
             Leads(
                 *edge.function, [](Node&) { return false; },
                 [&](Node& each) {
                   return each.sequence_nr() < first_of_stage_
                              ? !IsOneOf(each, {"ToCopy"})
                              : IsBuiltIn(each) && TakesData(each);
                 });
    };
    const auto factors = absl::MakeSpan(node.next_edges()).last(2);
    const auto sizes = node.input_metadata(0).shape_as_dim_vector();
    if (std::ranges::any_of(factors, [&](const Edge& edge) {
          return edge.is_valid() && !is_batch(edge);
        }))
      return Product::kOfLayer;
    // One product for each row.
    if (sizes.size() == 3 && (sizes[0] > 1 || factors_.rows == 1))
      return Product::kOther;
    if (std::ranges::all_of(factors, is_batch)) return Product::kOfPairs;
    // The other factor has no gradient. In a stage it is a frozen weight,
    // unless the result has an entry for each pair.
    if (node.sequence_nr() >= first_node_) return Product::kOther;
    return sizes.size() == 2 && sizes[0] == sizes[1] && sizes[0] > 1 &&
                   sizes[0] == static_cast<int64_t>(factors_.rows) &&
                   shape_.in_stage
               ? Product::kOther
               : Product::kOfLayer;
  }

  void Suspect(Doubt doubt) { shape_.doubt = std::max(shape_.doubt, doubt); }

  void AddUnread(const Path& path) {
    (path.constant ? constants_ : unread_) = true;
  }

  void AddMean(Path& path) {
    if (path.nonlinear) {
      curved_ = true;
      return;
    }
    Suspect(path.doubt);
    shape_.means.push_back(std::move(path.term));
    shape_.multipliers.insert(shape_.multipliers.end(),
                              path.multipliers.begin(), path.multipliers.end());
  }

  void AddSum(Path& path, const Below& below) {
    if (path.term.first_divisor || path.nonlinear) return AddMean(path);
    const bool plain =
        path.doubt == Doubt::kNone && !below.divided && !below.weighted;
    (plain ? sums_ : scaled_sums_) = true;
    shape_.may_divide_by_count |= below.divided_alike;
    sum_multipliers_.insert(sum_multipliers_.end(), path.multipliers.begin(),
                            path.multipliers.end());
  }

  template <typename Type>
  bool ReadCrossEntropy(Node& node, Path& path) {
    Type* loss = As<Type>(node);
    if (loss == nullptr || loss->reduction != at::Reduction::Mean) return false;
    const at::Tensor total = Saved(loss->total_weight_, node);
    const int64_t ignored = loss->ignore_index.expect_int();
    if (!total.defined()) {
      (path.nonlinear ? curved_ : ignored < 0 ? hidden_mean_ : unread_) = true;
      return true;
    }
    path.term = {.factor = path.term.factor,
                 .over_labels = true,
                 .ignore_index = ignored,
                 .class_weights = Saved(loss->weight_, node),
                 .labels = Saved(loss->target_, node)};
    path.Divide(total);
    AddMean(path);
    return true;
  }

  bool ReadReduction(Node& node, Path& path) {
    const int64_t reduction = ReductionOf(node);
    if (reduction == at::Reduction::None) return false;
    if (const Edge& list = *OperandOf(node);
        IsOneOf(node, {"Mean", "Sum"}) && StacksNumbers(*list.function)) {
      if (reduction == at::Reduction::Mean) path.scale /= SizeAt(list);
      Descend(*list.function, path);
      return true;
    }
    // A count that divides a mean is no less a factor.
    shape_.has_factor |= path.has_factor ||
                         (reduction != at::Reduction::Sum && path.divisor != 1);
    if (path.constant) return constants_ = true;
    shape_.scales.push_back(reduction == at::Reduction::Sum
                                ? path.scale
                                : path.scale / path.divisor);
    if (ReadCrossEntropy<nodes::NllLossBackward0>(node, path) ||
        ReadCrossEntropy<nodes::NllLoss2DBackward0>(node, path)) {
      return true;
    }
    const Edge& operand = *OperandOf(node);
    Below below;
    Inspect(*operand.function, node.sequence_nr() >= first_node_, 8, below);
    if (below.joins_rows) return unread_ = true;
    if (reduction == at::Reduction::Sum) {
      AddSum(path, below);
      return true;
    }
    if (below.weighted) Suspect(Doubt::kSlight);
    path.term.count = SizeAt(operand);
    path.term.first_divisor.reset();
    path.term.over_selection =
        below.masked || IsOneOf(*operand.function, {"Index"});
    AddMean(path);
    return true;
  }

  // A product with a constant, or a division by one.
  bool ReadScaling(Node& node, Path& path) {
    if (const auto* product = As<nodes::MulBackward1>(node)) {
      path.Scale(product->other.toDouble(), /*divides=*/false, factors_);
    } else if (const auto* quotient = As<nodes::DivBackward1>(node)) {
      path.Scale(quotient->other.toDouble(), /*divides=*/true, factors_);
    } else if (auto* product = As<nodes::MulBackward0>(node)) {
      const at::Tensor factor = ConstantOf(*product);
      if (IsNumber(factor)) {
        path.Scale(ValueOf(factor), /*divides=*/false, factors_);
      } else if (std::ranges::all_of(node.next_edges(), [&](const Edge& edge) {
                   return edge.is_valid() && DependsOnBatch(*edge.function);
                 })) {
        path.doubt = Doubt::kGrave;
      } else {
        if (factor.defined() && !path.constant)
          shape_.weights.push_back(factor);
        const bool counts = factor.defined() && !factor.is_floating_point();
        path.doubt =
            std::max(path.doubt, counts ? Doubt::kGrave : Doubt::kSlight);
      }
    } else if (auto* quotient = As<nodes::DivBackward0>(node)) {
      const at::Tensor divisor = Saved(quotient->other_, node);
      if (node.should_compute_output(1)) {
        path.nonlinear = DependsOnBatch(*node.next_edge(1).function);
      } else if (IsNumber(divisor)) {
        path.Scale(ValueOf(divisor), /*divides=*/true, factors_);
      } else if (factors_.IsShared(divisor)) {
        // It scales every microbatch alike.
      } else if (divisor.defined()) {
        path.Divide(divisor.reshape({}));
        path.term.first_divisor = 0;
      } else {
        AddUnread(path);
        return true;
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
    if (!of_numbers || node.num_outputs() == 0 || !IsBuiltIn(node))
      return AddUnread(path);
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

  // Whether it leads to the stage's inputs, by a way that nothing `blocks`. A
  // weight's node has the greatest number.
  template <typename Blocks>
  bool TakesBatch(Node& start, Blocks blocks) const {
    return Leads(start, blocks, [&](Node& node) {
      return node.sequence_nr() < first_of_stage_ || TakesData(node);
    });
  }

  // Looks no further than the loss function, or than a model's last layer.
  void Inspect(Node& node, bool in_loss, int depth, Below& below) const {
    if (depth == 0 || (in_loss && node.sequence_nr() < first_node_) ||
        IsOneOf(node, {"Mm", "Addmm", "Bmm", "Convolution", "LogSoftmax"})) {
      return;
    }
    const int64_t reduction = ReductionOf(node);
    below.joins_rows |= reduction != at::Reduction::None && JoinsRows(node) &&
                        DependsOnBatch(node);
    below.selected |= IsOneOf(node, {"Index", "MaskedSelect"});
    below.masked |= PicksByMask(node);
    below.divided |= reduction == at::Reduction::Mean || IsOneOf(node, {"Div"});
    if (auto* quotient = As<nodes::DivBackward0>(node);
        quotient != nullptr && !node.should_compute_output(1)) {
      const at::Tensor divisor = Saved(quotient->other_, node);
      below.divided_alike |= IsNumber(divisor)
                                 ? IsReciprocal(1 / ValueOf(divisor))
                                 : divisor.defined() && divisor.dim() == 0;
    }
    if (auto* product = As<nodes::MulBackward0>(node)) {
      const at::Tensor factor = ConstantOf(*product);
      const auto is_factor = [&](const at::Tensor& target) {
        return Aliases(target, factor);
      };
      if (IsNumber(factor)) {
        below.divided |= IsReciprocal(ValueOf(factor));
      } else if (factor.defined()) {
        below.weighted |= factor.is_floating_point() &&
                          std::ranges::none_of(targets_, is_factor);
      } else {
        // Hooks hide it.
        below.weighted |=
            node.should_compute_output(0) != node.should_compute_output(1);
      }
    }
    for (const Edge& edge : node.next_edges()) {
      if (edge.is_valid()) Inspect(*edge.function, in_loss, depth - 1, below);
    }
  }

  const uint64_t first_node_;
  const uint64_t first_of_stage_;
  const Tensors& targets_;
  const Factors factors_;
  LossShape shape_;
  int visited_ = 0;
  std::vector<double> sum_multipliers_;
  // The kinds of terms that there are, beside `means`.
  bool sums_ = false;
  bool scaled_sums_ = false;
  // A cross entropy whose divisor cannot be seen.
  bool hidden_mean_ = false;
  // A reduction that goes through a curve, such as a root.
  bool curved_ = false;
  bool constants_ = false;
  bool unread_ = false;
  bool is_void_ = true;
};

}  // namespace

bool IsReciprocal(double factor) {
  const double inverse = 1 / std::abs(factor);
  return inverse > 2.5 && std::abs(inverse - std::round(inverse)) < 1e-6;
}

double PrecisionOf(c10::ScalarType type) {
  return type == at::kBFloat16 ? 2e-2 : type == at::kHalf ? 2e-3 : 1e-4;
}

at::Tensor CountOfLabels(const at::Tensor& labels, const at::Tensor& counted,
                         const at::Tensor& class_weights) {
  if (!class_weights.defined()) return counted.sum();
  return class_weights.to(labels.device(), at::kDouble)
      .take(labels * counted)
      .mul_(counted)
      .sum();
}

bool Factors::IsCount(double number) const {
  return std::ranges::any_of(reads, [&](double read) {
    return std::abs(read - number) <= 1e-4 * std::abs(read);
  });
}

bool Factors::IsShared(const at::Tensor& tensor) const {
  return std::ranges::any_of(
      shared, [&](const at::Tensor& each) { return Aliases(each, tensor); });
}

bool Factors::IsUnsure(double number) const {
  return !are_constant && number != 0 && (std::abs(number) != 1 || rows == 1);
}

LossShape ReadLoss(const at::Tensor& loss, FirstNodes first,
                   const Tensors& targets, const Factors& factors) {
  const c10::NoGradGuard no_grad;
  Reader reader(first, targets, factors);
  reader.Read(*loss.grad_fn(), {});
  reader.LookForCoupling(*loss.grad_fn());
  return reader.Finish();
}

bool DependsOnBatch(const at::Tensor& number, FirstNodes first) {
  return Reader(first, {}, {}).DependsOnBatch(*number.grad_fn());
}

bool IsHeavy(const at::Tensor& loss, uint64_t first_of_loss) {
  const auto is_older = [&](Node& node) {
    return node.sequence_nr() < first_of_loss;
  };
  return loss.grad_fn() && Leads(*loss.grad_fn(), is_older, [&](Node& node) {
           return !is_older(node) && node.num_outputs() > 0 &&
                  MayBeProduct(node);
         });
}

bool IsPlainMean(const at::Tensor& loss, uint64_t first_of_stage) {
  const c10::NoGradGuard no_grad;
  return Reader({first_of_stage, first_of_stage}, {}, {})
      .IsPlainMean(*loss.grad_fn());
}

}  // namespace pipeloom::internal
