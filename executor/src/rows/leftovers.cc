#include "executor/src/rows/leftovers.h"

#include <algorithm>
#include <functional>
#include <iterator>

#include "absl/strings/str_format.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

void Leftovers::Begin(const StageContext& context, const Tensors& inputs,
                      const RowWatch& rows, const Tensors& buffers) {
  now_ = {context.stage, context.microbatch};
  tainted_ = {};
  of_buffers_ = {};
  had_rows_.clear();
  for (const at::Tensor& buffer : buffers) {
    had_rows_.push_back(rows.Find(buffer).reach >= RowReach::kOwnRow);
    if (had_rows_.back()) of_buffers_[buffer] = true;
  }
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
  std::vector<c10::Storage> all = kept_.Where(std::identity());
  std::ranges::copy(overwritten_.Where(std::identity()),
                    std::back_inserter(all));
  return all;
}

std::vector<c10::Storage> Leftovers::Tallies() const {
  return tallies_.Where(std::identity());
}

void Leftovers::EndCall() {
  left_ = tainted_ = {};
  kept_ = tallies_ = of_buffers_ = {};
  overwritten_.Filter(std::identity());
}

bool Leftovers::IsOfBuffers(const at::Tensor& tensor) const {
  const bool* found = of_buffers_.Find(tensor);
  return found != nullptr && *found;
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
  bool takes_buffer = false;
  for (const at::Tensor& tensor : op.tensors()) {
    if (IsOnlyAShape(op, tensor)) continue;
    if (!stale) stale = StaleOrigin(tensor);
    takes_buffer |= IsOfBuffers(tensor);
  }
  const bool writes = op.handle().schema().is_mutable();
  for (const at::Tensor& result : op.Results(outputs)) {
    if (writes && IsOnlyAShape(op, result)) left_.Erase(result);
    if (!HasPlainMemory(result) || (!writes && op.Passes(result))) continue;
    if (stale) tainted_[result] = *stale;
    if (takes_buffer) {
      of_buffers_[result] = true;
    } else if (writes && result.nbytes() == result.storage().nbytes()) {
      of_buffers_.Erase(result);
    }
  }
}

absl::Status Leftovers::End(const Tensors& results, const RowWatch& rows,
                            const Tensors& buffers, bool has_collectives) {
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
  for (size_t index = 0; index < std::min(buffers.size(), had_rows_.size());
       ++index) {
    const at::Tensor& buffer = buffers[index];
    if (!had_rows_[index] || !HasPlainMemory(buffer)) continue;
    const bool has_rows = rows.Find(buffer).reach >= RowReach::kOwnRow;
    overwritten_[buffer] = has_rows && !IsOfBuffers(buffer);
    tallies_[buffer] = has_rows && IsOfBuffers(buffer) && !has_collectives;
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
