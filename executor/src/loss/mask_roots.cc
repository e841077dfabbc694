#include "executor/src/loss/mask_roots.h"

#include <c10/util/hash.h>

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

MaskRoots::Root MaskRoots::RootOf(const at::Tensor& tensor) const {
  if (const Root* root = roots_.Find(tensor)) return *root;
  return {tensor.is_floating_point() ? nullptr : MemoryOf(tensor), 0};
}

void MaskRoots::Follow(const OperatorCall& op, const at::Tensor& result) {
  const Tensors& operands = op.tensors();
  if (operands.empty()) return;
  const bool takes_rows =
      std::ranges::any_of(operands, [&](const at::Tensor& each) {
        return each.dim() > 0 && RootOf(each).first == nullptr;
      });
  if (takes_rows && result.is_floating_point()) {
    for (const at::Tensor& each : operands) applied_.insert(RootOf(each));
    return;
  }
  Root root = RootOf(operands[0]);
  if (result.scalar_type() == at::kBool && result.dim() > 0 &&
      operands[0].scalar_type() != at::kBool) {
    if (root.first == nullptr) root.first = MemoryOf(operands[0]);
    root.second = c10::get_hash(op.name(), op.Numbers());
  }
  if (root.first != nullptr) roots_.Set(result, root);
}

void MaskRoots::Ask(const at::Tensor& tensor) {
  if (const Root root = RootOf(tensor); root.first != nullptr)
    asked_.insert(root);
}

bool MaskRoots::AreAllApplied() const {
  // A cross entropy takes the labels themselves.
  return !asked_.empty() && std::ranges::all_of(asked_, [&](const Root& root) {
    return applied_.contains(root) || applied_.contains({root.first, 0});
  });
}

}  // namespace pipeloom::internal
