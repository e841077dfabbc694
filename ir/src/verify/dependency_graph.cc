#include "ir/src/verify/dependency_graph.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <vector>

namespace pipeloom {

int QueueOf(Queues queues, int peer, const Message& message) {
  if (queues == Queues::kRank) return 0;
  return 2 * peer + (queues == Queues::kDirection && message.is_forward());
}

DependencyGraph::DependencyGraph(const ActionIndex& index,
                                 const DependencyOptions& options) {
  const Schedule& schedule = index.schedule();
  const bool messages = options.queues.has_value() && index.has_messages();
  const auto usable = [&](int node) {
    return node != kNone && !(options.ignored && (*options.ignored)[node]);
  };
  struct Ends {
    int here = kNone;
    int there = kNone;
  };
  std::vector<Ends> queue_tails(2 * schedule.rows.size());
  int previous = kNone;
  first_.reserve(index.size() + 1);
  edges_.reserve(static_cast<size_t>(index.size()) * (messages ? 3 : 2));

  index.ForEachAction([&](const Action& action, ActionRef at, int node) {
    first_.push_back(static_cast<int>(edges_.size()));
    if (index.OnRank(previous, at.rank)) edges_.push_back(previous);
    if (!IsMessage(action.kind)) {
      previous = node;
      if (!usable(node)) return;
      index.stages().ForEachInput(action, [&](const Message& input) {
        if (schedule.placement[input.source] == at.rank) return;
        if (messages) {
          const int send = index.Send(input), recv = index.Recv(input);
          if (usable(send) && usable(recv)) {
            edges_.push_back(recv);
            edges_.push_back(send);
            return;
          }
        }
        const int producer = index.Producer(input);
        if (usable(producer)) edges_.push_back(producer);
      });
    } else if (messages && options.queues != Queues::kNone && usable(node)) {
      const int other_end = index.OtherEnd(action);
      if (!usable(other_end)) return;
      const int peer = schedule.placement[action.other_stage];
      Ends& tail =
          queue_tails[QueueOf(*options.queues, peer, action.message())];
      if (index.OnRank(tail.here, at.rank)) {
        edges_.push_back(tail.here);
        edges_.push_back(tail.there);
      }
      tail = {node, other_end};
    }
  });
  first_.push_back(static_cast<int>(edges_.size()));
}

// Tarjan's strongly connected components, with a stack of its own.
DependencyGraph::Sorted DependencyGraph::Sort() const {
  constexpr int kUnseen = 0, kDone = std::numeric_limits<int>::max();
  struct Frame {
    int node, next_edge, depth;
  };
  Sorted sorted;
  sorted.order.reserve(size());
  // The lowest depth in `open`, counted from 1, that each node reaches.
  std::vector<int> reach(size(), kUnseen);
  std::vector<int> open;
  std::vector<Frame> path;
  const auto enter = [&](int node) {
    open.push_back(node);
    reach[node] = static_cast<int>(open.size());
    path.push_back({node, first_[node], reach[node]});
  };
  for (int start = 0; start < size(); ++start) {
    if (reach[start] == kUnseen) enter(start);
    while (!path.empty()) {
      Frame& frame = path.back();
      if (frame.next_edge < first_[frame.node + 1]) {
        const int next = edges_[frame.next_edge];
        if (reach[next] == kUnseen) {
          enter(next);
        } else {
          reach[frame.node] = std::min(reach[frame.node], reach[next]);
          ++frame.next_edge;
        }
        continue;
      }
      if (reach[frame.node] == frame.depth) {
        const auto first = open.begin() + (frame.depth - 1);
        for (auto member = first; member != open.end(); ++member) {
          reach[*member] = kDone;
          sorted.order.push_back(*member);
        }
        if (open.end() - first > 1)
          std::ranges::sort(sorted.knots.emplace_back(first, open.end()));
        open.erase(first, open.end());
      }
      path.pop_back();
    }
  }
  return sorted;
}

}  // namespace pipeloom
