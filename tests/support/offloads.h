// Schedules that offload at seeded places.

#ifndef PIPELOOM_TESTS_SUPPORT_OFFLOADS_H_
#define PIPELOOM_TESTS_SUPPORT_OFFLOADS_H_

#include <algorithm>
#include <random>
#include <vector>

#include "pipeloom/ir/schedule.h"

namespace pipeloom::test {

// Three in four activations go to the host and back, anywhere between their
// forward and their backward. The first of each row always does.
inline Schedule WithOffloads(Schedule schedule, std::mt19937& random) {
  for (std::vector<Action>& row : schedule.rows) {
    std::vector<Action> forwards;
    for (const Action& action : row) {
      ForEachPart(action, [&](const Action& part) {
        if (part.kind == ActionKind::kForward &&
            (forwards.empty() || random() % 4 > 0))
          forwards.push_back(part);
      });
    }
    for (const Action& forward : forwards) {
      std::vector<size_t> passes;
      for (size_t index = 0; index < row.size(); ++index) {
        ForEachPart(row[index], [&](const Action& part) {
          if (IsCompute(part.kind) && part.stage == forward.stage &&
              part.microbatch == forward.microbatch)
            passes.push_back(index);
        });
      }
      const auto place = [&] {
        return static_cast<int>(passes[0] + 1 +
                                random() % (passes[1] - passes[0]));
      };
      const auto [leaves, returns] = std::minmax({place(), place()});
      row.insert(row.begin() + returns,
                 Action::Reload(forward.stage, forward.microbatch));
      row.insert(row.begin() + leaves,
                 Action::Offload(forward.stage, forward.microbatch));
    }
  }
  return schedule;
}

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SUPPORT_OFFLOADS_H_
