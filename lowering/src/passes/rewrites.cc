#include "pipeloom/lowering/rewrites.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>
#include <vector>

namespace pipeloom {
namespace {

// Actions to add to a row, by the index before which they go.
using Insertions = std::multimap<int, Action>;

void InsertAll(const Insertions& insertions, std::vector<Action>& row) {
  std::vector<Action> result;
  result.reserve(row.size() + insertions.size());
  auto next = insertions.begin();
  for (int index = 0; index <= row.size(); ++index) {
    for (; next != insertions.end() && next->first == index; ++next)
      result.push_back(next->second);
    if (index < row.size()) result.push_back(row[index]);
  }
  row = std::move(result);
}

// The place after the compute at `index`, once the sends that follow are out.
int PastMessages(const std::vector<Action>& row, int index) {
  ++index;
  while (index < row.size() && IsMessage(row[index].kind)) ++index;
  return index;
}

// The indices of each stage's compute, for the stages without an action of
// `kind` in `row`.
std::map<int, std::deque<int>> UsesWithout(ActionKind kind,
                                           const std::vector<Action>& row) {
  std::map<int, std::deque<int>> uses;
  for (int index = 0; index < row.size(); ++index) {
    if (!IsCompute(row[index].kind)) continue;
    ForEachPart(row[index],
                [&](const Action& part) { uses[part.stage].push_back(index); });
  }
  for (const Action& action : row) {
    if (action.kind == kind) uses.erase(action.stage);
  }
  return uses;
}

// A stretch of a row for which a stage is unsharded.
struct Stay {
  int stage, first, last;
  // The first index at which there is room for it.
  int room = 0;
};

std::vector<Stay> FindStays(const std::vector<Action>& row, int capacity) {
  auto uses = UsesWithout(ActionKind::kUnshard, row);
  std::vector<Stay> stays;
  // Each unsharded stage, with the number of its stay.
  std::map<int, int> active;
  for (int index = 0; index < row.size(); ++index) {
    const auto next_use = [&](const auto& entry) -> int {
      std::deque<int>& left = uses[entry.first];
      while (!left.empty() && left.front() < index) left.pop_front();
      return left.empty() ? row.size() : left.front();
    };
    ForEachPart(row[index], [&](const Action& part) {
      if (!IsCompute(part.kind) || !uses.contains(part.stage)) return;
      if (!active.contains(part.stage)) {
        Stay stay = {part.stage, index, index};
        while (!active.empty() && std::ssize(active) >= capacity) {
          const auto latest = std::ranges::max_element(active, {}, next_use);
          if (next_use(*latest) == index) {
            stay.room = index;
            break;
          }
          stay.room = std::max(stay.room,
                               PastMessages(row, stays[latest->second].last));
          active.erase(latest);
        }
        active[part.stage] = static_cast<int>(stays.size());
        stays.push_back(stay);
      }
      stays[active[part.stage]].last = index;
    });
  }
  return stays;
}

Insertions Unshards(const std::vector<Action>& row, int capacity,
                    int lookahead) {
  const std::vector<Stay> stays = FindStays(row, capacity);
  Insertions insertions;
  for (const Stay& stay : stays) {
    insertions.emplace(PastMessages(row, stay.last),
                       Action::Sharding(ActionKind::kReshard, stay.stage));
  }
  for (int i = 0, start = 0; i < stays.size(); ++i) {
    const Stay& running = stays[std::max(0, i + 1 - std::max(lookahead, 1))];
    start = std::max({start, stays[i].room, running.first});
    insertions.emplace(start,
                       Action::Sharding(ActionKind::kUnshard, stays[i].stage));
  }
  return insertions;
}

Insertions Reductions(const std::vector<Action>& row) {
  Insertions insertions;
  for (const auto& [stage, uses] : UsesWithout(ActionKind::kReduceGrad, row)) {
    insertions.emplace(PastMessages(row, uses.back()),
                       Action::Sharding(ActionKind::kReduceGrad, stage));
  }
  return insertions;
}

}  // namespace

Schedule InsertSharding(Schedule schedule, const ShardingOptions& options) {
  const bool reduce_grad = options.reduce_grad && HasBackward(schedule);
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    std::vector<Action>& row = schedule.rows[rank];
    const int lookahead =
        rank < options.lookahead.size() ? options.lookahead[rank] : 1;
    if (options.unshard)
      InsertAll(Unshards(row, options.max_unsharded, lookahead), row);
    if (reduce_grad) InsertAll(Reductions(row), row);
  }
  return schedule;
}

Schedule SplitPairs(Schedule schedule) {
  for (std::vector<Action>& row : schedule.rows) {
    for (const Action& action : std::exchange(row, {}))
      ForEachPart(action, [&](const Action& part) { row.push_back(part); });
  }
  return schedule;
}

Schedule ForwardOnly(const Schedule& schedule) {
  Schedule forwards{schedule.name,
                    schedule.num_microbatches,
                    schedule.placement,
                    schedule.skips,
                    {}};
  for (const std::vector<Action>& row : schedule.rows) {
    std::vector<Action>& result = forwards.rows.emplace_back();
    for (const Action& action : row) {
      ForEachPart(action, [&](const Action& part) {
        if (part.kind == ActionKind::kForward) result.push_back(part);
      });
    }
  }
  return forwards;
}

}  // namespace pipeloom
