#include "executor/src/gradients/weights.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <vector>

namespace pipeloom::internal {
namespace {

std::vector<const Stage*> LastToFinishFirst(const std::vector<Action>& row,
                                            const std::vector<Stage>& stages) {
  std::map<int, int> last_compute;
  for (int index = 0; index < row.size(); ++index) {
    if (IsCompute(row[index].kind))
      ForEachPart(row[index], [&](const Action& part) {
        last_compute[part.stage] = index;
      });
  }
  std::vector<const Stage*> order;
  order.reserve(stages.size());
  for (const Stage& stage : stages) order.push_back(&stage);
  std::ranges::sort(order, std::greater(), [&](const Stage* stage) {
    return last_compute[stage->index];
  });
  return order;
}

}  // namespace

Weights SortWeights(const Schedule& schedule, int rank,
                    const std::vector<Stage>& stages, const TiedStages& tied,
                    const std::vector<ShardGroup>& shard_groups) {
  Weights weights;
  TensorSet seen;
  TensorSet& counted_elsewhere = weights.counted_elsewhere;
  for (const auto& [name, holders] : tied) {
    TiedWeight& weight = weights.tied.emplace_back();
    weight.name = name;
    weight.owned = schedule.placement[holders.front()] == rank;
    std::set<int> ranks;
    for (int stage : holders) ranks.insert(schedule.placement[stage]);
    weight.ranks.assign(ranks.begin(), ranks.end());
    for (const Stage& stage : stages) {
      const auto copy = stage.tied.find(name);
      if (copy == stage.tied.end() || !seen.Add(copy->second)) continue;
      if (!weight.owned || !weight.copies.empty())
        counted_elsewhere.Add(copy->second);
      weight.copies.push_back(copy->second);
      weights.all.push_back(copy->second);
    }
  }
  for (const Stage* stage : LastToFinishFirst(schedule.rows[rank], stages)) {
    Tensors& own = weights.finished_by[stage->index];
    std::ranges::copy_if(stage->parameters, std::back_inserter(own),
                         [&](const at::Tensor& w) { return seen.Add(w); });
    weights.all.insert(weights.all.end(), own.begin(), own.end());
  }
  for (const ShardGroup& group : shard_groups) {
    if (group.transport->rank() == 0) continue;
    for (const at::Tensor& weight : group.replicated)
      counted_elsewhere.Add(weight);
  }
  return weights;
}

}  // namespace pipeloom::internal
