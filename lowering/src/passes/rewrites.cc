#include "pipeloom/lowering/rewrites.h"

#include <utility>
#include <vector>

namespace pipeloom {
namespace {

// What a row holds for one stage.
struct StageUse {
  int first_compute = kNone;
  int last_compute = kNone;
  bool has_reduce_grad = false;
  bool has_unshard = false;
};

void FindUses(const std::vector<Action>& row, std::vector<StageUse>& uses) {
  for (int index = 0; index < row.size(); ++index) {
    ForEachPart(row[index], [&](const Action& part) {
      StageUse& use = uses[part.stage];
      if (IsCompute(part.kind)) {
        if (use.first_compute == kNone) use.first_compute = index;
        use.last_compute = index;
      } else if (IsSharding(part.kind)) {
        (part.kind == ActionKind::kReduceGrad ? use.has_reduce_grad
                                              : use.has_unshard) = true;
      }
    });
  }
}

}  // namespace

Schedule InsertSharding(Schedule schedule, const ShardingOptions& options) {
  const bool reduce_grad = options.reduce_grad && HasBackward(schedule);
  std::vector<StageUse> uses(schedule.num_stages());
  for (std::vector<Action>& row : schedule.rows) {
    FindUses(row, uses);
    std::vector<Action> result;
    // Held back until the sends that follow a stage's last compute are out.
    std::vector<Action> closing;
    for (int index = 0; index < row.size(); ++index) {
      if (!IsMessage(row[index].kind)) {
        result.insert(result.end(), closing.begin(), closing.end());
        closing.clear();
      }
      int visited = kNone;
      ForEachPart(row[index], [&](const Action& part) {
        if (std::exchange(visited, part.stage) == part.stage) return;
        const StageUse& use = uses[part.stage];
        const bool unshard = options.unshard && !use.has_unshard;
        if (index == use.first_compute && unshard) {
          result.push_back(Action::Sharding(ActionKind::kUnshard, part.stage));
        }
        if (index != use.last_compute) return;
        if (reduce_grad && !use.has_reduce_grad) {
          closing.push_back(
              Action::Sharding(ActionKind::kReduceGrad, part.stage));
        }
        if (unshard)
          closing.push_back(Action::Sharding(ActionKind::kReshard, part.stage));
      });
      result.push_back(row[index]);
    }
    result.insert(result.end(), closing.begin(), closing.end());
    row = std::move(result);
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
