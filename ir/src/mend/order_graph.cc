#include "ir/src/mend/order_graph.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "ir/src/analysis/simulation.h"
#include "ir/src/verify/dependency_graph.h"

namespace pipeloom {

OrderGraph::OrderGraph(const ActionIndex& index, Queues queues)
    : index_(&index),
      rows_(index.schedule().num_ranks()),
      position_(size()),
      behind_(size()),
      queued_(size()),
      loose_(size()),
      marks_(size()) {
  const std::vector<int>& placement = index.schedule().placement;
  Fixed fixed{std::vector(size(), kNone), std::vector(size(), kNone),
              std::vector(size(), kNone), std::vector(size(), kNone)};
  index.ForEachAction([&](const Action& action, ActionRef at, int node) {
    rows_[at.rank].push_back(node);
    fixed.first_need.push_back(static_cast<int>(fixed.needs.size()));
    fixed.rank[node] = at.rank;
    fixed.vertex[node] = node;
    if (IsCompute(action.kind) || IsCopy(action.kind)) {
      index.stages().ForEachInput(action, [&](const Message& input) {
        if (const int send = index.Send(input); send != kNone)
          fixed.needs.push_back(send);
      });
      ForEachDataDependency(index, action, [&](int other) {
        if (!index.has_messages() || index.OnRank(other, at.rank))
          fixed.needs.push_back(other);
      });
    }
    if (!IsMessage(action.kind)) return;
    fixed.twin[node] = index.OtherEnd(action);
    if (queues != Queues::kNone) {
      fixed.queue[node] =
          QueueOf(queues, placement[action.other_stage], action.message());
    }
    if (IsRecv(action.kind)) {
      fixed.vertex[node] = fixed.twin[node];
      return;
    }
    fixed.needs.push_back(index.Producer(action.message()));
    if (node < fixed.needs.back()) early_sends_.push_back(node);
  });
  fixed.first_need.push_back(static_cast<int>(fixed.needs.size()));
  fixed_ = std::make_shared<const Fixed>(std::move(fixed));
  for (int rank = 0; rank < rows_.size(); ++rank) Link(rank);
}

void OrderGraph::Link(int rank) {
  absl::flat_hash_map<int, int> tails;
  int previous = kNone, position = 0;
  for (const int node : rows_[rank]) {
    position_[node] = position++;
    behind_[node] = previous;
    queued_[node] = kNone;
    if (fixed_->twin[node] == kNone) previous = node;
    if (const int queue = fixed_->queue[node]; queue != kNone)
      queued_[node] =
          std::exchange(tails.try_emplace(queue, kNone).first->second, node);
  }
}

// Each end of a vertex has two waits for order, and they come first. A search
// so reaches the action at which a rank is stuck before it leaves that rank,
// and its cycles are short.
inline int OrderGraph::NumEdges(int vertex) const {
  return (fixed_->twin[vertex] == kNone ? 1 : 4) +
         fixed_->first_need[vertex + 1] - fixed_->first_need[vertex];
}

inline OrderGraph::Edge OrderGraph::EdgeOf(int vertex, int number) const {
  const int twin = fixed_->twin[vertex];
  if (const int need = number - (twin == kNone ? 1 : 4); need >= 0)
    return {vertex, fixed_->needs[fixed_->first_need[vertex] + need]};
  const int from = number < 2 ? vertex : twin;
  if (loose_[from]) return {};
  const std::vector<int>& chain = number % 2 == 0 ? behind_ : queued_;
  int to = chain[from];
  while (to != kNone && loose_[to]) to = chain[to];
  return {from, to, true};
}

std::optional<OrderGraph::Conflict> OrderGraph::Visit(int root) {
  path_.assign(1, {root});
  marks_[root] = Mark::kOpen;
  while (!path_.empty()) {
    Frame& frame = path_.back();
    if (frame.next_edge == NumEdges(frame.vertex)) {
      marks_[frame.vertex] = Mark::kSorted;
      sorted_.push_back(frame.vertex);
      path_.pop_back();
      ++work_;
      continue;
    }
    const int to = EdgeOf(frame.vertex, frame.next_edge++).to;
    if (to == kNone) continue;
    const int vertex = fixed_->vertex[to];
    if (marks_[vertex] == Mark::kUnseen) {
      marks_[vertex] = Mark::kOpen;
      path_.push_back({vertex});
    } else if (marks_[vertex] == Mark::kOpen) {
      for (const Frame& open : path_) marks_[open.vertex] = Mark::kUnseen;
      work_ += path_.size();
      return CloseCycle(vertex);
    }
  }
  return std::nullopt;
}

// To loosen an action inside a run of waits for order only shortens the run.
OrderGraph::Conflict OrderGraph::CloseCycle(int vertex) const {
  const auto taken = [&](const Frame& frame) {
    return EdgeOf(frame.vertex, frame.next_edge - 1);
  };
  Conflict conflict;
  Edge in = taken(path_.back());
  for (auto frame = std::ranges::find(path_, vertex, &Frame::vertex);
       frame != path_.end(); ++frame) {
    const Edge out = taken(*frame);
    conflict.cycle.push_back(frame->vertex);
    if (!in.is_order || !out.is_order || in.to != out.from) {
      if (in.is_order) conflict.movable.push_back(in.to);
      if (out.is_order) conflict.movable.push_back(out.from);
    }
    in = out;
  }
  return conflict;
}

// This is no cycle, since compute does not wait for the sends before it.
std::optional<OrderGraph::Conflict> OrderGraph::FindEarlySend() const {
  for (const int send : early_sends_) {
    const int producer = fixed_->needs[fixed_->first_need[send]];
    if (!loose_[send] && !loose_[producer] &&
        position_[send] < position_[producer])
      return Conflict{{send, producer}};
  }
  return std::nullopt;
}

std::optional<OrderGraph::Conflict> OrderGraph::Advance() {
  work_ += size() / 32;
  for (int node = 0; node < size(); ++node) {
    const int vertex = fixed_->vertex[node];
    if (marks_[vertex] == Mark::kSorted) continue;
    if (std::optional<Conflict> conflict = Visit(vertex)) return conflict;
  }
  return FindEarlySend();
}

void OrderGraph::Rewind(int progress) {
  for (; sorted_.size() > progress; sorted_.pop_back())
    marks_[sorted_.back()] = Mark::kUnseen;
}

std::vector<int> OrderGraph::PlacesFor(int node) {
  const Fixed& fixed = *fixed_;
  // What waits for `node`, and what it waits for, by any way.
  std::vector<char> later(size()), earlier(size());
  const auto for_each_awaited = [&](int vertex, auto visit) {
    for (int number = NumEdges(vertex); number-- > 0;) {
      if (const int to = EdgeOf(vertex, number).to; to != kNone)
        visit(fixed.vertex[to]);
    }
  };
  const auto own = std::ranges::find(sorted_, fixed.vertex[node]);
  later[*own] = earlier[*own] = 1;
  for (auto vertex = own + 1; vertex != sorted_.end(); ++vertex)
    for_each_awaited(*vertex,
                     [&](int other) { later[*vertex] |= later[other]; });
  for (size_t i = own - sorted_.begin() + 1; i-- > 0;) {
    if (earlier[sorted_[i]])
      for_each_awaited(sorted_[i], [&](int other) { earlier[other] = 1; });
  }
  work_ += size();

  const bool is_message = fixed.twin[node] != kNone;
  const auto makes = [&](int compute, int send) {
    return fixed.twin[send] != kNone && fixed.vertex[send] == send &&
           fixed.needs[fixed.first_need[send]] == compute;
  };
  const std::vector<int>& row = rows_[fixed.rank[node]];
  int least = 0, most = static_cast<int>(row.size()) - 1;
  for (const int other : row) {
    if (loose_[other]) continue;
    const int at = position_[other] - (position_[other] > position_[node]);
    const int vertex = fixed.vertex[other];
    const bool queues =
        fixed.queue[node] != kNone && fixed.queue[node] == fixed.queue[other];
    // All that follows compute waits for it, but only its queue for a message.
    if ((earlier[vertex] && (!is_message || queues)) || makes(other, node))
      least = at + 1;
    if ((later[vertex] && (fixed.twin[other] == kNone || queues)) ||
        makes(node, other))
      most = std::min(most, at);
  }
  std::vector<int> places(std::max(most - least + 1, 0));
  std::iota(places.begin(), places.end(), least);
  if (!is_message && !IsCopy(index_->action(node).kind))
    KeepUnsharded(node, places);
  return places;
}

void OrderGraph::KeepUnsharded(int node, std::vector<int>& places) const {
  const std::vector<int>& row = rows_[fixed_->rank[node]];
  std::vector<char> barred(row.size());
  ForEachPart(index_->action(node), [&](const Action& part) {
    const bool makes_weights = part.kind == ActionKind::kBackward ||
                               part.kind == ActionKind::kBackwardWeight;
    bool managed = false, unsharded = false, reduced = false;
    int at = 0;
    for (const int other : row) {
      if (other == node) continue;
      const Action& action = index_->action(other);
      if (IsSharding(action.kind) && action.stage == part.stage) {
        if (action.kind == ActionKind::kReduceGrad) {
          reduced = makes_weights;
        } else {
          if (!managed) std::fill_n(barred.begin(), at + 1, 1);
          managed = true;
          unsharded = action.kind == ActionKind::kUnshard;
        }
      }
      if (reduced || (managed && !unsharded)) barred[at + 1] = 1;
      ++at;
    }
  });
  const auto is_barred = [&](int place) { return barred[place] != 0; };
  if (!std::ranges::all_of(places, is_barred)) std::erase_if(places, is_barred);
}

void OrderGraph::Put(int node, int position) {
  const int rank = fixed_->rank[node], from = position_[node];
  MoveWithin(rows_[rank], from, position + (position > from));
  loose_[node] = 0;
  Link(rank);
  Rewind(0);
}

void OrderGraph::PullNeedsForward() {
  std::vector<int> turns(size());
  std::iota(turns.begin(), turns.end(), 0);
  std::ranges::stable_sort(turns, {}, [&](int node) {
    return (position_[node] + 0.5) / rows_[fixed_->rank[node]].size();
  });
  Rewind(0);
  std::ranges::fill(loose_, 1);
  for (const int node : turns) {
    if (marks_[node] != Mark::kSorted) Visit(node);
  }
  for (std::vector<int>& row : rows_) row.clear();
  for (const int node : sorted_) rows_[fixed_->rank[node]].push_back(node);
  for (int rank = 0; rank < rows_.size(); ++rank) Link(rank);
  std::ranges::fill(loose_, 0);
}

Schedule OrderGraph::ToSchedule() const {
  Schedule schedule = index_->schedule();
  for (int rank = 0; rank < rows_.size(); ++rank) {
    const Action* actions = index_->schedule().rows[rank].data();
    const int first = index_->node({rank, 0});
    for (int i = 0; i < rows_[rank].size(); ++i)
      schedule.rows[rank][i] = actions[rows_[rank][i] - first];
  }
  return schedule;
}

}  // namespace pipeloom
