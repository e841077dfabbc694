#include "executor/src/loss/mask_roots.h"

#include <algorithm>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

const void* MemoryOf(const at::Tensor& tensor) {
  return HasPlainMemory(tensor) && tensor.dim() > 0
             ? tensor.storage().unsafeGetStorageImpl()
             : nullptr;
}

}  // namespace

const void* MaskRoots::RootOf(const at::Tensor& tensor) const {
  if (const auto* root = roots_.Find(tensor)) return *root;
  return tensor.is_floating_point() ? nullptr : MemoryOf(tensor);
}

void MaskRoots::Follow(const OperatorCall& op, const at::Tensor& result) {
  const Tensors& operands = op.tensors();
  if (operands.empty()) return;
  const bool takes_rows =
      std::ranges::any_of(operands, [&](const at::Tensor& each) {
        return each.dim() > 0 && RootOf(each) == nullptr;
      });
  if (takes_rows && result.is_floating_point()) {
    for (const at::Tensor& each : operands) {
      if (const void* root = RootOf(each)) applied_.insert(root);
    }
    return;
  }
  const void* root = RootOf(operands[0]);
  if (root == nullptr && !result.is_floating_point())
    root = MemoryOf(operands[0]);
  if (root != nullptr) roots_.Set(result, root);
}

void MaskRoots::Ask(const at::Tensor& tensor) {
  if (const void* root = RootOf(tensor)) asked_.insert(root);
}

bool MaskRoots::AreAllApplied() const {
  return !asked_.empty() && std::ranges::includes(applied_, asked_);
}

}  // namespace pipeloom::internal
