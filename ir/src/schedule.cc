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

int64_t CountActions(const Schedule& schedule) {
  int64_t count = 0;
  for (const std::vector<Action>& row : schedule.rows) count += row.size();
  return count;
}

bool IsAllCompute(const Schedule& schedule) {
  return std::ranges::all_of(schedule.rows, [](const std::vector<Action>& row) {
    return std::ranges::all_of(row, IsCompute, &Action::kind);
  });
}

bool HasMessages(const Schedule& schedule) {
  return AnyAction(schedule, IsMessage);
}

bool HasCopies(const Schedule& schedule) { return AnyAction(schedule, IsCopy); }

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
      links_(std::max(num_stages - 1, 0)),
      skips_(skips) {
  const auto join = [&](const Skip& edge) {
    producers_[edge.destination].push_back(edge.source);
    consumers_[edge.source].push_back(edge.destination);
  };
  for (int link = 0; link < links_; ++link) join({link, link + 1});
  std::ranges::sort(skips_);
  std::ranges::for_each(skips_, join);
}

int StageGraph::FindSkip(Skip skip) const {
  const auto found = std::ranges::lower_bound(skips_, skip);
  if (found == skips_.end() || *found != skip) return kNone;
  return links_ + static_cast<int>(found - skips_.begin());
}

}  // namespace pipeloom
