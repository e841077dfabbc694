#include "pipeloom/ir/schedule.h"

#include <algorithm>
#include <vector>

namespace pipeloom {
namespace {

template <typename Predicate>
bool AnyAction(const Schedule& schedule, Predicate matches) {
  return std::ranges::any_of(
      schedule.rows, [&](const std::vector<Action>& row) {
        return std::ranges::any_of(row, matches, &Action::kind);
      });
}

}  // namespace

std::vector<int> StagesOfRank(const std::vector<int>& placement, int rank) {
  std::vector<int> stages;
  for (int stage = 0; stage < placement.size(); ++stage) {
    if (placement[stage] == rank) stages.push_back(stage);
  }
  return stages;
}

bool HasMessages(const Schedule& schedule) {
  return AnyAction(schedule, IsMessage);
}

bool HasBackward(const Schedule& schedule) {
  return AnyAction(schedule, [](ActionKind kind) {
    return IsCompute(kind) && kind != ActionKind::kForward;
  });
}

Schedule WithoutMessages(Schedule schedule) {
  for (std::vector<Action>& row : schedule.rows) {
    std::erase_if(row,
                  [](const Action& action) { return IsMessage(action.kind); });
  }
  return schedule;
}

StageGraph::StageGraph(int num_stages, const std::vector<Skip>& skips)
    : producers_(num_stages),
      consumers_(num_stages),
      first_edge_(num_stages + 1, 0) {
  std::vector<Skip> edges;
  edges.reserve(num_stages + skips.size());
  for (int stage = 1; stage < num_stages; ++stage)
    edges.push_back({stage - 1, stage});
  const auto first_skip = edges.insert(edges.end(), skips.begin(), skips.end());
  std::sort(first_skip, edges.end());
  for (const Skip& edge : edges) {
    producers_[edge.destination].push_back(edge.source);
    consumers_[edge.source].push_back(edge.destination);
  }
  for (int stage = 0; stage < num_stages; ++stage) {
    first_edge_[stage + 1] = first_edge_[stage] + consumers_[stage].size() +
                             producers_[stage].size();
  }
}

int StageGraph::EdgeIndex(int source, int destination) const {
  if (source < 0 || source >= consumers_.size()) return kNone;
  const bool forward = source < destination;
  const std::vector<int>& ends = (forward ? consumers_ : producers_)[source];
  if (ends.empty()) return kNone;
  const int first =
      first_edge_[source] + (forward ? 0 : consumers_[source].size());
  if (ends.front() == destination) return first;
  const auto found =
      std::lower_bound(ends.begin() + 1, ends.end(), destination);
  if (found == ends.end() || *found != destination) return kNone;
  return first + static_cast<int>(found - ends.begin());
}

}  // namespace pipeloom
