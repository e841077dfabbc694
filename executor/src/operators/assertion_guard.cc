#include "executor/src/operators/assertion_guard.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ranges>

#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

// What a kernel asserts of every element of an operand.
struct Bounds {
  at::Tensor operand;
  int64_t least;
  int64_t most;
  std::optional<int64_t> exception;
};

std::vector<Bounds> BoundsOfIndices(const OperatorCall& op) {
  std::vector<Bounds> all;
  const c10::IValue indices = op["indices"];
  int64_t dim = 0;
  for (const c10::IValue& each : indices.toListRef()) {
    const at::Tensor index = each.isTensor() ? each.toTensor() : at::Tensor();
    const bool is_mask = index.defined() && index.element_size() == 1;
    if (index.defined() && !is_mask) {
      const int64_t size = op.tensors()[0].size(dim);
      all.push_back({index, -size, size - 1});
    }
    dim += is_mask ? index.dim() : 1;
  }
  return all;
}

std::vector<Bounds> BoundsOf(const OperatorCall& op) {
  if (!op.IsAten() || op.tensors().empty()) return {};
  const at::Tensor& self = op.tensors()[0];
  if (op.Is({"_assert_async"}) && self.scalar_type() == at::kBool)
    return {{self, 1, 1}};
  if (op.Is({"binary_cross_entropy"}))
    return {{self, 0, 1}, {op["target"].toTensor(), 0, 1}};
  if (op.Is({"index", "index_put"})) return BoundsOfIndices(op);
  if (op.Is({"embedding_bag"}))
    return {{op["indices"].toTensor(), 0, self.size(0) - 1}};
  if (op.Is({"put", "take"}))
    return {{op["index"].toTensor(), -self.numel(), self.numel() - 1}};
  if (op.Is({"multi_margin_loss", "nll_loss2d_forward", "nll_loss_forward"})) {
    return {{op["target"].toTensor(), 0, self.size(self.dim() > 1 ? 1 : 0) - 1,
             op["ignore_index"].toOptional<int64_t>()}};
  }
  // Such as gather, scatter and index_select, of which an embedding is made.
  if (!op["index"].isTensor() || !op["dim"].isInt() || self.dim() == 0)
    return {};
  const int64_t size = self.size(op["dim"].toInt());
  return {
      {op["index"].toTensor(), op.Is({"index_fill"}) ? -size : 0, size - 1}};
}

bool Holds(const Bounds& bounds) {
  const at::Tensor& values = bounds.operand;
  // The first two are a compiler's.
  if (IsSubclass(values) ||
      values.key_set().has(c10::DispatchKey::Functionalize) ||
      !HasPlainMemory(values) || values.is_cpu())
    return true;
  const at::Tensor fits =
      values.ge(bounds.least).logical_and_(values.le(bounds.most));
  if (bounds.exception) fits.logical_or_(values.eq(*bounds.exception));
  return fits.all().item<bool>();
}

}  // namespace

AssertionGuard::~AssertionGuard() {
  for (const auto& each : replaced_ | std::views::reverse)
    IgnoringErrors([&] { each.first.set_data(each.second); });
}

void AssertionGuard::Expect(const OperatorCall& op) {
  for (const Bounds& bounds : BoundsOf(op)) {
    if (Holds(bounds)) continue;
    const at::Tensor& operand = bounds.operand;
    replaced_.emplace_back(operand, operand.variable_data());
    operand.set_data(
        at::full_like(operand, std::max<int64_t>(bounds.least, 0)));
    if (fault_.empty())
      fault_ = std::string(op.name()) + " is given a value out of its range";
  }
}

}  // namespace pipeloom::internal
