#include "executor/src/rows/leftovers.h"

#include <functional>

#include "absl/strings/str_format.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

void Leftovers::Begin(const StageContext& context, const Tensors& inputs) {
  now_ = {context.stage, context.microbatch};
  tainted_ = {};
  // The batch's memory serves every microbatch, and so may a message's.
  ForEachTensor(*context.batch, [&](const at::Tensor& each) {
    left_.Erase(each);
    if (HasPlainMemory(each)) kept_[each] = false;
  });
  for (const at::Tensor& input : inputs) left_.Erase(input);
}

bool Leftovers::IsOfAnother(const at::Tensor& tensor, int microbatch) const {
  const Origin* origin = left_.Find(tensor);
  const bool* is_kept = kept_.Find(tensor);
  return origin != nullptr && origin->microbatch != microbatch &&
         is_kept != nullptr && *is_kept;
}

std::vector<c10::Storage> Leftovers::Kept() const {
  return kept_.Where(std::identity());
}

std::optional<Leftovers::Origin> Leftovers::StaleOrigin(
    const at::Tensor& tensor) const {
  if (const Origin* origin = tainted_.Find(tensor)) return *origin;
  const Origin* origin = left_.Find(tensor);
  if (origin == nullptr || origin->stage == now_.stage ||
      origin->microbatch == now_.microbatch)
    return std::nullopt;
  return *origin;
}

void Leftovers::See(const OperatorCall& op,
                    const std::vector<c10::IValue>& outputs) {
  std::optional<Origin> stale;
  for (const at::Tensor& tensor : op.tensors()) {
    if (!stale && !IsOnlyAShape(op, tensor)) stale = StaleOrigin(tensor);
  }
  const bool writes = op.handle().schema().is_mutable();
  for (const at::Tensor& result : op.Results(outputs)) {
    if (writes && IsOnlyAShape(op, result)) left_.Erase(result);
    if (stale && HasPlainMemory(result) && (writes || !op.Passes(result)))
      tainted_[result] = *stale;
  }
}

absl::Status Leftovers::End(const Tensors& results, const RowWatch& rows,
                            const Tensors& buffers) {
  for (const at::Tensor& result : results) {
    const std::optional<Origin> origin = StaleOrigin(result);
    if (!origin) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "it goes by a tensor that stage %d has left behind for microbatch %d, "
        "as in an attribute or a hook's dict; pass that on through the stages' "
        "outputs",
        origin->stage, origin->microbatch));
  }
  for (const c10::Storage& memory : rows.OwnRows()) left_[memory] = now_;
  for (const c10::Storage& memory : rows.MadeOfRows()) kept_.Add(memory, true);
  for (const Tensors* others : {&results, &buffers}) {
    for (const at::Tensor& each : *others) {
      if (HasPlainMemory(each)) kept_[each] = false;
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
