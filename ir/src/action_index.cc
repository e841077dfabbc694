#include "pipeloom/ir/action_index.h"

#include <algorithm>
#include <cstddef>
#include <vector>

namespace pipeloom {

ActionIndex::ActionIndex(const Schedule& schedule)
    : schedule_(&schedule),
      stages_(schedule),
      num_microbatches_(schedule.num_microbatches),
      first_node_{0} {
  for (const std::vector<Action>& row : schedule.rows)
    first_node_.push_back(first_node_.back() + static_cast<int>(row.size()));
  const size_t microbatches = num_microbatches_;
  for (std::vector<int>* table : {&forwards_, &inputs_, &weights_})
    table->assign(schedule.num_stages() * microbatches, kNone);
  if (HasMessages(schedule)) {
    for (std::vector<int>* table : {&sends_, &recvs_})
      table->assign(std::max(stages_.num_edges(), 1) * microbatches, kNone);
  }
  ForEachAction([&](const Action& action, ActionRef, int node) {
    ForEachPart(action, [&](const Action& part) { Enter(part, node); });
  });
}

ActionRef ActionIndex::ref(int node) const {
  const auto after = std::ranges::upper_bound(first_node_, node);
  const int rank = static_cast<int>(after - first_node_.begin()) - 1;
  return {rank, node - first_node_[rank]};
}

void ActionIndex::Enter(const Action& part, int node) {
  const auto enter = [&](std::vector<int>& table, int row) {
    const size_t slot = Slot(table, row, part.microbatch);
    if (slot < table.size() && table[slot] == kNone) table[slot] = node;
  };
  if (IsMessage(part.kind)) {
    // A SEND_F to an earlier stage is not that stage's gradient.
    const Message message = part.message();
    const bool send = IsSend(part.kind);
    if (part.kind == (send ? Action::Send : Action::Recv)(message).kind)
      enter(send ? sends_ : recvs_, Edge(message));
    return;
  }
  if (IsCopy(part.kind)) {
    for (std::vector<int>* table : {&offloads_, &reloads_})
      table->resize(forwards_.size(), kNone);
    enter(part.kind == ActionKind::kOffload ? offloads_ : reloads_, part.stage);
    return;
  }
  const bool both = part.kind == ActionKind::kBackward;
  if (part.kind == ActionKind::kForward) enter(forwards_, part.stage);
  if (both || part.kind == ActionKind::kBackwardInput)
    enter(inputs_, part.stage);
  if (both || part.kind == ActionKind::kBackwardWeight)
    enter(weights_, part.stage);
}

}  // namespace pipeloom
