// What each action of a schedule waits for.

#ifndef PIPELOOM_IR_SRC_VERIFY_DEPENDENCY_GRAPH_H_
#define PIPELOOM_IR_SRC_VERIFY_DEPENDENCY_GRAPH_H_

#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "pipeloom/ir/action_index.h"
#include "pipeloom/ir/queues.h"

namespace pipeloom {

// Which of its rank's queues a message to or from `peer` joins.
int QueueOf(Queues queues, int peer, const Message& message);

struct DependencyOptions {
  // The model for the schedule's own messages. Without one they are left out,
  // and compute waits directly for the compute that feeds it.
  std::optional<Queues> queues;
  // For each node, whether to take it out of all but its row's order. This
  // keeps a fault that is already known from showing up again as a cycle.
  const std::vector<bool>* ignored = nullptr;
};

// The nodes are those of an ActionIndex. One stands for "has run" if it is
// compute or sharding, and for "has started" if it is a copy, a send or a
// receive; to wait for a message's end is to wait for both its nodes.
//
//  - Every action waits for the one before it in its row, messages aside.
//    That stands in for data from the same rank too, so the graph is
//    whole only if each row is in order, which the verifier checks first.
//  - Compute waits for each input from another rank: for the end of its
//    message, or else for its producer.
//  - A message waits for the end of the one before it in its queue.
//
// The schedule runs to its end exactly if this graph has no cycle.
class DependencyGraph {
 public:
  explicit DependencyGraph(const ActionIndex& index,
                           const DependencyOptions& options = {});

  int size() const { return static_cast<int>(first_.size()) - 1; }
  absl::Span<const int> waits_for(int node) const {
    return absl::MakeConstSpan(edges_.data() + first_[node],
                               edges_.data() + first_[node + 1]);
  }

  struct Sorted {
    // Every node, each after all that it waits for, where cycles allow.
    std::vector<int> order;
    // The largest groups of nodes that all wait for each other, each in
    // ascending order. A group comes after those that it waits for.
    std::vector<std::vector<int>> knots;
  };
  // Takes linear time.
  Sorted Sort() const;

 private:
  std::vector<int> first_;
  std::vector<int> edges_;
};

// The RELOAD that the compute `action` waits for, or kNone.
inline int ReloadFor(const ActionIndex& index, const Action& action) {
  if (!index.has_copies()) return kNone;
  const Action part =
      action.kind == ActionKind::kOverlap ? action.backward_half() : action;
  return part.kind == ActionKind::kBackward ||
                 part.kind == ActionKind::kBackwardInput
             ? index.Reload(part.stage, part.microbatch)
             : kNone;
}

// Calls `visit(int node)` on each action whose result the compute or copy
// `action` reads, on any rank: the producers of its inputs, a backward's
// forward and RELOAD, a W's I, and what a copy moves. Those that the schedule
// lacks are left out.
template <typename Visitor>
void ForEachDataDependency(const ActionIndex& index, const Action& action,
                           Visitor&& visit) {
  const auto found = [&](int node) {
    if (node != kNone) visit(node);
  };
  ForEachPart(action, [&](const Action& part) {
    if (part.kind == ActionKind::kBackwardWeight) {
      found(index.BackwardInput(part.stage, part.microbatch));
    } else if (part.kind == ActionKind::kReload) {
      found(index.Offload(part.stage, part.microbatch));
    } else if (part.kind != ActionKind::kForward) {
      found(index.Forward(part.stage, part.microbatch));
    }
  });
  found(ReloadFor(index, action));
  index.stages().ForEachInput(
      action, [&](const Message& input) { found(index.Producer(input)); });
}

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_VERIFY_DEPENDENCY_GRAPH_H_
