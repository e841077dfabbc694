#include "executor/src/loss/division.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>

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
  follows_zero |= other.follows_zero;
  by_statistic |= other.by_statistic;
  addend = std::max(addend, other.addend);
}

bool PicksByData(const OperatorCall& op) {
  const auto is_mask = [](const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kBool;
  };
  return op.Is({"argwhere", "masked_select", "nonzero", "nonzero_numpy"}) ||
         (op.Is({"where"}) && op.arguments().size() == 1) ||
         (op.Is({"index"}) &&
          std::ranges::any_of(op.tensors() | std::views::drop(1), is_mask));
}

}  // namespace pipeloom::internal
