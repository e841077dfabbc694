// What each action waits for, in rows that can be rearranged.
//
// It has the waits of DependencyGraph, and besides them an edge for each result
// that an action reads. A "loose" action keeps only the latter, as if it had
// been lifted out of its row. So a set of actions can be moved to mend a
// schedule only if, with those loose, no cycle is left.

#ifndef PIPELOOM_IR_SRC_MEND_ORDER_GRAPH_H_
#define PIPELOOM_IR_SRC_MEND_ORDER_GRAPH_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "pipeloom/ir/action_index.h"
#include "pipeloom/ir/queues.h"

namespace pipeloom {

class OrderGraph {
 public:
  // The schedule must be complete. Nodes keep their numbers as they move.
  OrderGraph(const ActionIndex& index, Queues queues);

  int size() const { return index_->size(); }
  int position(int node) const { return position_[node]; }
  int node_at(ActionRef at) const { return rows_[at.rank][at.index]; }
  // The steps taken so far, for budgets.
  int64_t work() const { return work_; }

  // To loosen an action keeps what is sorted. Before fastening it, Rewind() to
  // where the sorting then stood.
  void SetLoose(int node, bool loose) { loose_[node] = loose; }

  struct Conflict {
    // Any repair moves one of these. If there is none, there is no repair.
    std::vector<int> movable;
    std::vector<int> cycle;
  };
  // Sorts on, as far as the next conflict or to the end.
  std::optional<Conflict> Advance();
  int progress() const { return static_cast<int>(sorted_.size()); }
  void Rewind(int progress);

  // With all sorted: the positions in its row, ascending, at which a loose
  // `node` makes no conflict. If some of them fit its stage's sharding actions,
  // then only those.
  std::vector<int> PlacesFor(int node);
  // Moves and fastens `node`, and rewinds to the start.
  void Put(int node, int position);

  // Mends a schedule without messages in linear time, at any number of moves:
  // each action pulls all that it needs ahead of itself.
  void PullNeedsForward();

  Schedule ToSchedule() const;

 private:
  // What never changes. The two ends of a message are one vertex, the send.
  struct Fixed {
    std::vector<int> vertex, twin, rank, queue;
    std::vector<int> first_need, needs;
  };
  // `from` waits for `to`. Either may be a receive.
  struct Edge {
    int from = kNone;
    int to = kNone;
    bool is_order = false;
  };
  struct Frame {
    int vertex;
    int next_edge = 0;
  };
  enum class Mark : uint8_t { kUnseen, kOpen, kSorted };

  int NumEdges(int vertex) const;
  // Its `to` is kNone where there is nothing to wait for.
  Edge EdgeOf(int vertex, int number) const;
  std::optional<Conflict> Visit(int root);
  Conflict CloseCycle(int vertex) const;
  std::optional<Conflict> FindEarlySend() const;
  void Link(int rank);
  void KeepUnsharded(int node, std::vector<int>& places) const;

  const ActionIndex* index_;
  std::shared_ptr<const Fixed> fixed_;
  std::vector<std::vector<int>> rows_;
  std::vector<int> position_;
  // The compute or sharding action before each node, and the message before it
  // in its queue, loose or not.
  std::vector<int> behind_, queued_;
  std::vector<char> loose_;
  // The sends that at first stood before their producers.
  std::vector<int> early_sends_;
  std::vector<Mark> marks_;
  std::vector<int> sorted_;
  std::vector<Frame> path_;
  int64_t work_ = 0;
};

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_MEND_ORDER_GRAPH_H_
