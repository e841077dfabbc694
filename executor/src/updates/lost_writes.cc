#include "executor/src/updates/lost_writes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {

bool LostWrites::HasCopied(const at::Tensor& operand,
                           const at::Tensor& view) const {
  const at::Tensor shard = options_.sharded.local_part(operand);
  const auto has_shard = [&](const at::Tensor& tensor) {
    return tensor.defined() &&
           Aliases(options_.sharded.local_part(tensor), shard);
  };
  return !has_shard(view) &&
         std::ranges::any_of(weights_, [&](const at::Tensor& weight) {
           return has_shard(weight) || has_shard(weight.grad());
         });
}

void LostWrites::See(const OperatorCall& op,
                     const std::vector<c10::IValue>& outputs) {
  const at::Tensor& operand = op.tensors()[0];
  const c10::FunctionSchema& schema = op.handle().schema();
  const c10::AliasInfo* alias = schema.arguments()[0].alias_info();
  if (alias == nullptr || place_) return;
  const bool is_copy = copies_.Find(operand) != nullptr;
  if (alias->isWrite()) {
    if (is_copy) place_ = Locate(options_);
    return;
  }
  const bool slices = op.Is({"chunk", "narrow", "select", "slice", "split",
                             "split_with_sizes", "unbind"});
  const Tensors views = op.Results(outputs);
  if (views.empty() || !(is_copy || (slices && HasCopied(operand, views[0]))))
    return;
  for (const at::Tensor& view : views) copies_.Set(view, true);
}

absl::Status LostWrites::Verdict() const {
  if (!place_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      *place_,
      ", a write to some rows of a sharded weight or gradient has gone to a "
      "gathered copy, and is lost; edit the whole tensor, as by a mask that is "
      "sharded like it, or do not shard it"));
}

}  // namespace pipeloom::internal
