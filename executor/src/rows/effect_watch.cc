#include "executor/src/rows/effect_watch.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

thread_local int open_fsdp_ranges = 0;

struct FsdpRange : at::ObserverContext {};

std::unique_ptr<at::ObserverContext> OpenRange(
    const at::RecordFunction& range) {
  if (!std::string_view(range.name()).starts_with("FSDP::")) return nullptr;
  ++open_fsdp_ranges;
  return std::make_unique<FsdpRange>();
}

void CloseRange(const at::RecordFunction& /*range*/,
                at::ObserverContext* context) {
  if (context != nullptr) --open_fsdp_ranges;
}

}  // namespace

EffectWatch::Scope::Scope(EffectWatch& watch)
    : operators_(watch),
      ranges_(at::RecordScope::USER_SCOPE,
              at::RecordFunctionCallback(&OpenRange, &CloseRange)) {}

void EffectWatch::Lend(const at::Tensor& tensor) {
  if (HasPlainMemory(tensor)) memory_[tensor].is_own = true;
}

bool EffectWatch::HasSet(const at::Tensor& tensor) const {
  const Memory* memory = memory_.Find(tensor);
  return memory != nullptr && memory->is_set;
}

bool EffectWatch::HoldsSum(const at::Tensor& tensor) const {
  const Memory* memory = memory_.Find(tensor);
  return memory != nullptr && memory->holds_sum;
}

void EffectWatch::See(const OperatorCall& op,
                      const std::vector<c10::IValue>& outputs) {
  // A compiler traces backwards and collectives with stand-ins.
  if (!op.tensors().empty() && std::ranges::all_of(op.tensors(), IsSubclass))
    return;
  // FSDP also casts the inputs, whose copies are then the forward's own.
  if (open_fsdp_ranges > 0 && !op.Is({"_to_copy"})) return;
  has_collectives_ |= op.IsCollective();
  is_pure_ &= !torch::autograd::get_current_node() || op.tensors().empty();
  const bool sums =
      op.Is({"_foreach_add", "_foreach_lerp", "add", "lerp", "sub"}) ||
      (op.Is({"copy"}) && HoldsSum(op.tensors().at(1)));
  // A compiled region writes to memory that no operator has made.
  const bool edits = op.handle().schema().is_mutable() && op["out"].isNone();
  for (const at::Tensor& result : op.Results(outputs)) {
    if (!HasPlainMemory(result)) continue;
    Memory& memory = memory_[result];
    memory.holds_sum |= sums;
    const bool is_new =
        op.Is({"lift_fresh"}) ||
        std::ranges::none_of(op.tensors(), [&](const at::Tensor& each) {
          return Aliases(each, result);
        });
    memory.is_own |= is_new;
    // That gives the words that it meets what it would at any time.
    memory.is_set |= is_new || (edits && !op.Is({"embedding_renorm"}));
    is_pure_ &= memory.is_own || !edits;
  }
}

}  // namespace pipeloom::internal
