#include "executor/src/run/batch_tape.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <utility>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {

BatchTape::BatchTape(Call& call, const Account& account) {
  const auto swap = [&](at::Tensor& tensor, const std::string& name) {
    if (!tensor.defined() || !tensor.requires_grad() || IsSubclass(tensor) ||
        account.IsListed(tensor)) {
      return;
    }
    originals_.push_back(std::exchange(tensor, stand_ins_.Watch(tensor)));
    names_.push_back(name);
  };
  for (Batch& batch : call.microbatches) {
    for (Tensors* list : {&batch.inputs, &batch.targets}) {
      for (at::Tensor& tensor : *list) swap(tensor, "");
    }
    for (auto& [name, tensor] : batch.side) swap(tensor, name);
  }
}

std::vector<std::string> BatchTape::Backward(double divisor) {
  if (originals_.empty()) return {};
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      c10::autocast_dispatch_keyset);
  Tensors gradients = stand_ins_.Backward({});
  std::vector<std::string> reached;
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (!gradients[index].defined()) continue;
    if (divisor != 1) gradients[index] = gradients[index] / divisor;
    const std::string& name = names_[index];
    if (!name.empty() && std::ranges::count(reached, name) == 0)
      reached.push_back(name);
  }
  Tape behind;
  behind.SetOutputs(originals_);
  behind.Backward(std::move(gradients));
  return reached;
}

}  // namespace pipeloom::internal
