#include "executor/src/loss/op_shape.h"

#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

constexpr double kEpsilon = 1e-5;

// What its mean divides by, if not by labels.
int64_t CountOf(const OperatorCall& op) {
  const at::Tensor& input = op.tensors()[0];
  if (input.dim() < 2 || input.numel() == 0) return input.numel();
  if (op.Is({"ctc_loss"})) return input.dim() == 3 ? input.size(1) : 1;
  if (op.Is({"cross_entropy_loss"})) return input.numel() / input.size(1);
  return op.Is({"cosine_embedding_loss", "triplet_margin_loss"})
             ? input.numel() / input.size(-1)
             : input.numel();
}

bool IsOnePlainMean(const std::optional<LossShape>& shape) {
  return shape && shape->means.size() == 1 && !shape->means[0].over_labels &&
         !shape->means[0].factor.defined();
}

}  // namespace

LossShape DividedBy(LossShape shape, const at::Tensor& count) {
  if (shape.means.empty()) shape.means = {{.first_divisor = 0}};
  shape.kind = LossShape::Kind::kMean;
  MeanTerm& term = shape.means[0];
  term.factor = count;
  term.precision = PrecisionOf(count.scalar_type());
  return shape;
}

bool IsZeroUnless(const OperatorCall& op) {
  return op.Is({"where"}) && op["self"].isTensor() &&
         NumberOf(op["other"]) == 0;
}

std::optional<LossShape> ShapeOfReduction(const OperatorCall& op) {
  const c10::IValue how = op["reduction"];
  if (how.isInt() ? how.toInt() == at::Reduction::Sum
                  : op.Is({"sum", "nansum"}))
    return LossShape{.kind = LossShape::Kind::kSum};
  if (op.Is({"nanmean"}) && !IsSubclass(op.tensors()[0])) {
    const at::Tensor& all = op.tensors()[0];
    return LossShape{.means = {{.factor = all.isnan().logical_not_().sum()}}};
  }
  if (!how.isInt() && !op.Is({"mean"})) return std::nullopt;
  MeanTerm term = {.count = static_cast<double>(CountOf(op))};
  const c10::IValue ignored = op["ignore_index"];
  if (!ignored.isNone() && !op.tensors()[1].is_floating_point()) {
    if (!ignored.isInt() || IsSubclass(op.tensors()[1])) return std::nullopt;
    term = {.over_labels = true,
            .ignore_index = ignored.toInt(),
            .class_weights =
                op.tensors().size() > 2 ? op.tensors()[2] : at::Tensor(),
            .labels = op.tensors()[1]};
  }
  return LossShape{.means = {std::move(term)}};
}

std::optional<LossShape> ShapeOfArithmetic(const OperatorCall& op,
                                           NumberOperands operands,
                                           const Factors& factors) {
  std::optional<LossShape> shape = std::move(operands.first);
  if (op.Is({"alias", "clone", "contiguous", "detach", "mean", "nan_to_num",
             "neg", "reshape", "squeeze", "sum", "to", "unsqueeze", "view"}))
    return shape;
  if (IsZeroUnless(op)) return std::move(operands.second);
  if (!shape) return std::nullopt;
  const bool sums = shape->kind == LossShape::Kind::kSum;
  const c10::IValue other = op["other"];
  const std::optional<double> number = NumberOf(other);
  // That only starts a sum, or keeps a count from being 0.
  if (op.Is({"add", "rsub"}) && number && std::abs(*number) <= kEpsilon)
    return shape;
  if (op.Is({"add", "sub"})) {
    const std::optional<LossShape>& more = operands.second;
    if (!more || more->kind != shape->kind) return std::nullopt;
    shape->means.insert(shape->means.end(), more->means.begin(),
                        more->means.end());
    shape->has_factor |= more->has_factor;
    shape->doubt = std::max(shape->doubt, more->doubt);
    shape->multipliers.insert(shape->multipliers.end(),
                              more->multipliers.begin(),
                              more->multipliers.end());
    return shape;
  }
  const bool is_read = number && sums && factors.IsCount(*number);
  if (number && !is_read && op.Is({"div", "mul", "true_divide"})) {
    if (factors.are_constant && !(sums && number == 0)) return shape;
    shape->has_factor |= factors.IsUnsure(*number);
  }
  if (op.Is({"mul"}) && number && !(sums && IsReciprocal(*number))) {
    shape->multipliers.push_back(std::abs(*number));
    return shape;
  }
  // As in `(errors * mask).mean() / mask.mean()`.
  if (op.Is({"div", "true_divide"}) && IsOnePlainMean(shape) &&
      IsOnePlainMean(operands.second) && operands.is_second_without_graph)
    return DividedBy(*std::move(shape), other.toTensor());
  if (!op.Is({"div", "true_divide"}) ||
      (!number && !(sums && other.isTensor())))
    return std::nullopt;
  for (MeanTerm& term : shape->means) {
    if (number && term.first_divisor) term.count *= std::abs(*number);
  }
  if (!sums || (!number && factors.IsShared(other.toTensor()))) return shape;
  if (!number && IsSubclass(other.toTensor())) return std::nullopt;
  MeanTerm term = {.count = std::abs(number.value_or(1)),
                   .factor = number ? at::Tensor() : other.toTensor(),
                   .first_divisor = std::abs(number.value_or(0)),
                   .over_selection = is_read};
  if (!number) term.precision = PrecisionOf(term.factor.scalar_type());
  const bool by_count =
      number || operands.is_second_floored ||
      (operands.second && operands.second->kind == LossShape::Kind::kSum);
  return LossShape{.doubt = by_count ? shape->doubt : Doubt::kGrave,
                   .means = {std::move(term)},
                   .multipliers = shape->multipliers,
                   .has_factor = shape->has_factor};
}

Twists TwistsOf(const OperatorCall& op, const NumberOperands& operands) {
  const auto is_mean = [](const std::optional<LossShape>& shape) {
    return shape && shape->kind == LossShape::Kind::kMean;
  };
  // One that is multiplied by 0 stands in for a mean.
  const auto is_sum = [](const std::optional<LossShape>& shape) {
    return shape && shape->kind == LossShape::Kind::kSum &&
           std::ranges::count(shape->multipliers, 0) == 0;
  };
  const bool first = is_mean(operands.first);
  const bool second = is_mean(operands.second);
  if (!first && !second) return {};
  if (op.Is({"mul"})) return {.is_curved = first && second};
  if (op.Is({"add", "sub"}))
    return {.has_sum = is_sum(operands.first) || is_sum(operands.second)};
  // One mean over another is how a masked one may be written.
  return {.is_curved = op.handle().hasTag(at::Tag::pointwise) &&
                       !op.Is({"clone", "div", "nan_to_num", "neg", "rsub",
                               "true_divide", "where"})};
}

LossShape WithCounts(LossShape shape) {
  for (MeanTerm& term : shape.means) {
    if (term.over_labels)
      term.factor = CountOfLabels(
          term.labels, term.labels.ne(term.ignore_index), term.class_weights);
    if (term.factor.defined()) term.factor = term.factor.reshape({});
  }
  return shape;
}

}  // namespace pipeloom::internal
