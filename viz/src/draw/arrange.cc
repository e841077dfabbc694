#include "viz/src/draw/arrange.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace pipeloom::viz {

std::vector<std::vector<double>> Arrange(
    const std::vector<std::vector<double>>& lengths,
    std::vector<Constraint> constraints) {
  struct Lane {
    // The first of its constraints that is not yet applied.
    size_t constraint = 0;
    // The earliest start of its next node, so far.
    double time = 0;
    bool on_stack = false;
  };
  std::ranges::stable_sort(constraints, std::less(), &Constraint::to);
  std::vector<Lane> lanes(lengths.size());
  for (size_t i = constraints.size(); i-- > 0;)
    lanes[constraints[i].to.rank].constraint = i;

  std::vector<std::vector<double>> starts(lengths.size());
  // Nodes to place. Each is wanted by the next node of the lane below it.
  std::vector<ActionRef> stack;
  const auto push = [&](ActionRef goal) {
    stack.push_back(goal);
    lanes[goal.rank].on_stack = true;
  };
  for (int first = 0; first < lengths.size(); ++first) {
    push({first, static_cast<int>(lengths[first].size()) - 1});
    while (!stack.empty()) {
      const ActionRef goal = stack.back();
      Lane& lane = lanes[goal.rank];
      const ActionRef next{goal.rank,
                           static_cast<int>(starts[goal.rank].size())};
      if (next.index > goal.index) {
        lane.on_stack = false;
        stack.pop_back();
      } else if (lane.constraint == constraints.size() ||
                 constraints[lane.constraint].to != next) {
        starts[next.rank].push_back(lane.time);
        lane.time += lengths[next.rank][next.index];
      } else if (const auto& [from, to, offset] = constraints[lane.constraint];
                 from.index < starts[from.rank].size()) {
        lane.time = std::max(lane.time, starts[from.rank][from.index] + offset);
        ++lane.constraint;
      } else if (lanes[from.rank].on_stack) {
        ++lane.constraint;  // It closes a cycle.
      } else {
        push(from);
      }
    }
  }
  return starts;
}

}  // namespace pipeloom::viz
