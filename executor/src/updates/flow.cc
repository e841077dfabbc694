#include "executor/src/updates/flow.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "absl/strings/str_cat.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

c10::intrusive_ptr<c10d::ProcessGroup> GroupOf(const OperatorCall& op) {
  c10::IValue group = op["process_group"];
  if (group.isNone()) group = op["group_name"];
  if (group.isNone()) return nullptr;
  return group.isString() ? c10d::resolve_process_group(group.toStringRef())
                          : group.toCustomClass<c10d::ProcessGroup>();
}

bool IsOwnGroup(const void* origin, const ExecutorOptions& options) {
  const auto has_it = [&](const auto& group) {
    return group.transport->origin() == origin;
  };
  return (options.data_parallel && options.data_parallel->origin() == origin) ||
         std::ranges::any_of(options.shard_groups, has_it) ||
         std::ranges::any_of(options.stage_groups, has_it);
}

}  // namespace

bool HasElements(const at::Tensor& tensor) {
  return HasPlainMemory(tensor) && !IsSubclass(tensor) && tensor.numel() > 0;
}

Bytes Bytes::Of(const at::Tensor& tensor) {
  const int64_t begin = tensor.storage_offset() * tensor.element_size();
  const size_t size = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize());
  return {begin, begin + static_cast<int64_t>(size)};
}

bool GoesByPlace(const OperatorCall& op) {
  return std::ranges::any_of(
      std::array{"_foreach_", "_fused_", "_amp_foreach_"},
      [&](const char* prefix) { return op.name().starts_with(prefix); });
}

Tensors OperandsAt(const OperatorCall& op, size_t place) {
  Tensors operands;
  for (const c10::IValue& argument : op.arguments()) {
    if (argument.isTensor()) operands.push_back(argument.toTensor());
    if (argument.isTensorList() && place < argument.toListRef().size())
      operands.push_back(argument.toListRef()[place].toTensor());
  }
  return operands;
}

bool Writes(const OperatorCall& op, const Tensors& operands,
            const at::Tensor& result) {
  return op.handle().schema().is_mutable() ||
         std::ranges::none_of(operands, [&](const at::Tensor& operand) {
           return Aliases(operand, result);
         });
}

bool LeavesStage(const OperatorCall& op, const ExecutorOptions& options) {
  if (!op.IsCollective()) return false;
  bool leaves = true;
  IgnoringErrors([&] {
    const auto group = GroupOf(op);
    const auto backend =
        group ? group->getBackend(op.tensors().at(0).device().type()) : nullptr;
    leaves = backend && !IsOwnGroup(backend.get(), options);
  });
  return leaves;
}

CodePlace Locate(const ExecutorOptions& options) {
  const std::string place = options.locate ? options.locate() : "";
  return std::make_shared<const std::string>(
      place.empty() ? "after a step" : absl::StrCat("in ", place));
}

}  // namespace pipeloom::internal
