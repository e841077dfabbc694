#include "tests/support/edits.h"

#include <algorithm>
#include <vector>

#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/lowering/rewrites.h"
#include "pipeloom/schedules/registry.h"
#include "tests/support/mutants.h"
#include "tests/support/status.h"

namespace pipeloom::test {

Schedule SomeSchedule(std::mt19937& random) {
  if (random() % 3 == 0) return RandomSchedule(random);
  const std::vector<const Generator*> all = Registry::Global().List();
  const Generator& generator = *all[random() % all.size()];
  const int ranks = 2 + static_cast<int>(random() % 7);
  Schedule schedule = Must(Generate(generator, {ranks, 2 * ranks}));
  if (random() % 2 == 0) schedule = Must(PlaceMessages(schedule));
  if (random() % 4 > 0) return schedule;
  return InsertSharding(schedule, {HasBackward(schedule), true,
                                   1 + static_cast<int>(random() % 2)});
}

Costs SomeCosts(std::mt19937& random, int stages) {
  const auto draw = [&] {
    std::vector<double> values(stages);
    for (double& value : values)
      value = static_cast<double>(1 + random() % 8) / 4;
    return values;
  };
  if (random() % 4 == 0) return {};
  return {draw(), draw(), draw(), static_cast<double>(random() % 8) / 4};
}

Schedule MoveOne(Schedule schedule, std::mt19937& random) {
  std::vector<Action>& row = schedule.rows[random() % schedule.rows.size()];
  const int from = static_cast<int>(random() % row.size());
  const Action action = row[from];
  row.erase(row.begin() + from);
  const int size = static_cast<int>(row.size());
  const int reach = random() % 4 == 0 ? size : 8;
  const int by = static_cast<int>(random() % (2 * reach + 1)) - reach;
  row.insert(row.begin() + std::clamp(from + by, 0, size), action);
  return schedule;
}

void Apply(const Move& move, Schedule& schedule) {
  std::vector<Action>& row = schedule.rows[move.from.rank];
  const auto find = [&](const Action& action, int number) {
    auto found = std::ranges::find(row, action);
    while (--number > 0) found = std::find(found + 1, row.end(), action);
    return found;
  };
  const auto from = find(move.action, move.number);
  const auto to = find(move.anchor, move.anchor_number) + (move.before ? 0 : 1);
  if (to <= from) {
    std::rotate(to, from, from + 1);
  } else {
    std::rotate(from, from + 1, to);
  }
}

}  // namespace pipeloom::test
