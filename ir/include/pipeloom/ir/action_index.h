// Numbers a schedule's actions, and finds each one by what it does.

#ifndef PIPELOOM_IR_ACTION_INDEX_H_
#define PIPELOOM_IR_ACTION_INDEX_H_

#include <cstddef>
#include <vector>

#include "pipeloom/ir/action.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// A node is an action's number: rank 0's row comes first, then rank 1's, and
// so on. Every look-up takes constant time, or the logarithm of the ranks.
class ActionIndex {
 public:
  // `schedule` must outlive the index, and have sizes and skips that the
  // verifier accepts; OrderCompute() in verifier.h sees to that. Actions that
  // name no stage, microbatch or edge of it get a node, but are never found.
  explicit ActionIndex(const Schedule& schedule);

  const Schedule& schedule() const { return *schedule_; }
  const StageGraph& stages() const { return stages_; }
  bool has_messages() const { return !sends_.empty(); }
  bool has_copies() const { return !offloads_.empty(); }

  int size() const { return first_node_.back(); }
  int node(ActionRef ref) const { return first_node_[ref.rank] + ref.index; }
  ActionRef ref(int node) const;
  const Action& action(int node) const { return schedule_->at(ref(node)); }
  bool OnRank(int node, int rank) const {
    return node >= first_node_[rank] && node < first_node_[rank + 1];
  }

  // Calls `visit(const Action&, ActionRef, int node)` on every action in turn.
  template <typename Visitor>
  void ForEachAction(Visitor&& visit) const {
    int node = 0;
    for (int rank = 0; rank < schedule_->num_ranks(); ++rank) {
      int index = 0;
      for (const Action& action : schedule_->rows[rank])
        visit(action, ActionRef{rank, index++}, node++);
    }
  }

  // The look-ups take any numbers. Each returns the first node that does the
  // work, alone or as half of a pair, or kNone. A B is found as both an I and
  // a W.
  int Forward(int stage, int microbatch) const {
    return Find(forwards_, stage, microbatch);
  }
  int BackwardInput(int stage, int microbatch) const {
    return Find(inputs_, stage, microbatch);
  }
  int BackwardWeight(int stage, int microbatch) const {
    return Find(weights_, stage, microbatch);
  }
  int Offload(int stage, int microbatch) const {
    return Find(offloads_, stage, microbatch);
  }
  int Reload(int stage, int microbatch) const {
    return Find(reloads_, stage, microbatch);
  }
  int Producer(const Message& message) const {
    return Find(message.is_forward() ? forwards_ : inputs_, message.source,
                message.microbatch);
  }
  int Consumer(const Message& message) const {
    return Find(message.is_forward() ? forwards_ : inputs_, message.destination,
                message.microbatch);
  }
  int Send(const Message& message) const {
    return Find(sends_, Edge(message), message.microbatch);
  }
  int Recv(const Message& message) const {
    return Find(recvs_, Edge(message), message.microbatch);
  }
  // The receive of a send, or the send of a receive.
  int OtherEnd(const Action& end) const {
    return IsSend(end.kind) ? Recv(end.message()) : Send(end.message());
  }

 private:
  int Edge(const Message& message) const {
    return stages_.EdgeIndex(message.source, message.destination);
  }
  // Tables have a row for each stage or edge, and a column for each
  // microbatch. Returns the size of `table` for a place outside it.
  size_t Slot(const std::vector<int>& table, int row, int microbatch) const {
    if (row < 0 || microbatch < 0 || microbatch >= num_microbatches_)
      return table.size();
    const size_t slot = static_cast<size_t>(row) * num_microbatches_;
    return slot < table.size() ? slot + microbatch : table.size();
  }
  int Find(const std::vector<int>& table, int row, int microbatch) const {
    const size_t slot = Slot(table, row, microbatch);
    return slot < table.size() ? table[slot] : kNone;
  }
  void Enter(const Action& part, int node);

  const Schedule* schedule_;
  StageGraph stages_;
  int num_microbatches_;
  std::vector<int> first_node_;
  std::vector<int> forwards_, inputs_, weights_, sends_, recvs_;
  std::vector<int> offloads_, reloads_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_IR_ACTION_INDEX_H_
