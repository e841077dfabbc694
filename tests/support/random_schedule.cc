#include "tests/support/random_schedule.h"

#include <algorithm>
#include <random>
#include <vector>

namespace pipeloom::test {

Schedule RandomSchedule(std::mt19937& random, const RandomScheduleOptions& options) {
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  Schedule schedule = {.name = "random", .num_microbatches = 1 + below(5)};
  schedule.rows.resize(1 + below(4));
  const int stages = schedule.num_ranks() + below(4);
  for (int stage = 0; stage < stages; ++stage) schedule.placement.push_back(stage % schedule.num_ranks());
  std::ranges::shuffle(schedule.placement, random);
  for (int source = 0; options.skips && source < stages; ++source) {
    for (int destination = source + 2; destination < stages; ++destination) {
      if (below(5) == 0) schedule.skips.push_back({source, destination});
    }
  }

  // Each microbatch goes down the chain and up again, which orders skips too.
  std::vector<Action> ready;
  ready.reserve(schedule.num_microbatches);
  for (int microbatch = 0; microbatch < schedule.num_microbatches; ++microbatch) ready.push_back(Action::F(0, microbatch));
  while (!ready.empty()) {
    std::swap(ready[below(ready.size())], ready.back());
    const Action action = ready.back();
    ready.pop_back();
    schedule.rows[schedule.placement[action.stage]].push_back(action);
    const auto backward = [&](int stage) {
      ready.push_back((below(2) == 0 ? Action::B : Action::I)(stage, action.microbatch));
    };
    if (action.kind == ActionKind::kBackwardInput) ready.push_back(Action::W(action.stage, action.microbatch));
    if (action.kind == ActionKind::kForward && action.stage + 1 < stages) {
      ready.push_back(Action::F(action.stage + 1, action.microbatch));
    } else if (action.kind == ActionKind::kForward) {
      backward(action.stage);
    } else if (action.kind != ActionKind::kBackwardWeight && action.stage > 0) {
      backward(action.stage - 1);
    }
  }
  return schedule;
}

}  // namespace pipeloom::test
