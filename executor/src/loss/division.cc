#include "executor/src/loss/division.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {

namespace {

void Raise(at::Tensor& flag, const at::Tensor& other) {
  if (other.defined() && !other.is_same(flag))
    flag = flag.defined() ? flag | other : other;
}

}  // namespace

void Division::Merge(const Division& other) {
  Raise(is_floored, other.is_floored);
  Raise(has_dividend, other.has_dividend);
  may_be_floored |= other.may_be_floored;
  by_statistic |= other.by_statistic;
  addend = std::max(addend, other.addend);
}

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

double AddendOf(const OperatorCall& op) {
  return op.Is({"add", "sub"}) ? std::abs(NumberOf(op["other"]).value_or(0))
                               : 0;
}

at::Tensor IsSmoothed(const at::Tensor& divisor, double addend) {
  constexpr double kNegligible = 1e-3;
  if (addend <= kNegligible || IsSubclass(divisor)) return {};
  return divisor.lt(addend / kNegligible).reshape({});
}

bool PicksByData(const OperatorCall& op) {
  const auto is_mask = [](const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kBool;
  };
  return op.Is({"argwhere", "masked_select", "nonzero", "nonzero_numpy"}) ||
         (op.Is({"where"}) && op.arguments().size() == 1) ||
         (op.Is({"index"}) && std::ranges::any_of(op.tensors(), is_mask));
}

}  // namespace pipeloom::internal
