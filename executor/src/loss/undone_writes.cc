#include "executor/src/loss/undone_writes.h"

#include <algorithm>
#include <ranges>

#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {

UndoneWrites::UndoneWrites(const Tensors& lent) {
  for (const at::Tensor& tensor : lent) {
    if (HasPlainMemory(tensor)) own_[tensor] = true;
  }
  tap_.emplace(*this);
}

UndoneWrites::~UndoneWrites() {
  Stop();
  for (const auto& each : kept_ | std::views::reverse)
    IgnoringErrors([&] { each.first.copy_(each.second); });
}

void UndoneWrites::Expect(const OperatorCall& op) {
  // A compiled region's `out` is memory of its own that no operator has made.
  if (!op.handle().schema().is_mutable() || !op["out"].isNone()) return;
  const c10::IValue self = op["self"];
  const Tensors written =
      self.isTensor() ? Tensors{self.toTensor()} : op.Results({});
  for (const at::Tensor& tensor : written) {
    if (!HasPlainMemory(tensor) || IsSubclass(tensor) || own_.Find(tensor))
      continue;
    const at::Tensor values = tensor.variable_data();
    kept_.emplace_back(values, values.clone());
  }
}

void UndoneWrites::See(const OperatorCall& op,
                       const std::vector<c10::IValue>& outputs) {
  for (const at::Tensor& result : op.Results(outputs)) {
    const auto is_result = [&](const at::Tensor& operand) {
      return Aliases(operand, result);
    };
    if (HasPlainMemory(result) && std::ranges::none_of(op.tensors(), is_result))
      own_[result] = true;
  }
}

}  // namespace pipeloom::internal
