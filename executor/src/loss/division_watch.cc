#include "executor/src/loss/division_watch.h"

#include <ATen/ATen.h>

#include <cmath>
#include <optional>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// Division::is_floored of the one number that `op` has made of `count`. It is
// undefined unless `op` is a floor.
at::Tensor IsFloored(const OperatorCall& op, const at::Tensor& count,
                     const at::Tensor& result) {
  if (!op.Is(
          {"clamp", "clamp_min", "clip", "fmax", "max", "maximum", "where"}) ||
      count.scalar_type() == at::kBool || IsSubclass(result))
    return {};
  if (!result.is_same(count)) return result.gt(count).reshape({});
  // An edit in place has left no count to compare with.
  const std::optional<double> floor = NumberOf(op["min"]);
  return floor ? result.le(*floor).reshape({}) : at::Tensor();
}

// Division::addend of the same.
double AddendOf(const OperatorCall& op) {
  return op.Is({"add", "sub"}) ? std::abs(NumberOf(op["other"]).value_or(0))
                               : 0;
}

// Whether that is enough of a `divisor` to act as a floor. It is undefined if
// it cannot be.
at::Tensor IsSmoothed(const at::Tensor& divisor, double addend) {
  constexpr double kNegligible = 1e-3;
  if (addend <= kNegligible || IsSubclass(divisor)) return {};
  return divisor.lt(addend / kNegligible).reshape({});
}

}  // namespace

void DivisionWatch::ReadCount(double count, at::Tensor is_floored) {
  reads_.emplace_back(count == 0 ? 1 : count,
                      Division{.is_floored = std::move(is_floored),
                               .may_be_floored = count == 0,
                               .by_statistic = count != 0});
  latest_is_zero_ = count == 0;
}

void DivisionWatch::CompareCount(const Tensors& statistics) {
  ReadCount(0);
  // The host has just waited for it.
  latest_is_zero_ = statistics.size() != 1 || statistics[0].numel() != 1 ||
                    statistics[0].is_complex() ||
                    statistics[0].item<double>() == 0;
}

bool DivisionWatch::IsMeanOverCount(const OperatorCall& op) const {
  const Tensors& operands = op.tensors();
  if (op.Is({"div", "true_divide"}) && operands.size() == 2) {
    const OpNote& second = notes_[operands[1]];
    return notes_[operands[0]].shape && second.is_statistic && second.shape;
  }
  return op.Is({"nanmean"}) ||
         (!operands.empty() && notes_[operands[0]].count_below.defined());
}

Division DivisionWatch::Follow(const OperatorCall& op,
                               const at::Tensor& result) const {
  Division division;
  const bool divides = op.Is({"div", "true_divide"});
  const bool of_sum = divides && notes_.IsSum(op.tensors()[0]);
  const bool of_loss = of_sum || (divides && op.tensors()[0].requires_grad());
  for (const at::Tensor& tensor : op.tensors()) {
    const OpNote* known = notes_.Find(tensor);
    if (known == nullptr || op.name().ends_with("_like")) continue;
    division.Merge(known->division);
    if (!known->is_statistic || tensor.numel() != 1) continue;
    division.by_statistic |= of_loss && !tensor.is_same(op.tensors()[0]);
    if (result.numel() == 1 && !result.requires_grad()) {
      division.Merge({.is_floored = IsFloored(op, tensor, result),
                      .addend = AddendOf(op)});
    }
    if (of_sum && !tensor.is_same(op.tensors()[0]))
      division.Merge({IsSmoothed(tensor, known->division.addend)});
  }
  for (const auto& [number, read] : reads_) {
    if ((read.may_be_floored ? of_sum : of_loss) &&
        NumberOf(op["other"]) == number)
      division.Merge(read);
  }
  division.follows_zero |=
      of_sum && latest_is_zero_ && NumberOf(op["other"]) == 1;
  if (((of_sum && division.has_any()) ||
       (result.numel() == 1 && IsMeanOverCount(op))) &&
      !IsSubclass(result)) {
    division.Merge({.has_dividend =
                        result.detach().nan_to_num(0, 1, 1).ne(0).reshape({})});
  }
  return division;
}

}  // namespace pipeloom::internal
