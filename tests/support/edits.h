// Seeded schedules of a realistic size, and the edits that people make to them.

#ifndef PIPELOOM_TESTS_SUPPORT_EDITS_H_
#define PIPELOOM_TESTS_SUPPORT_EDITS_H_

#include <random>

#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::test {

// Valid: a RandomSchedule(), or a named one on up to 8 ranks, which may hold
// its messages and sharding actions.
Schedule SomeSchedule(std::mt19937& random);

// Uneven, and in quarters, so that their sums are exact.
Costs SomeCosts(std::mt19937& random, int stages);

// Moves one action within its row, mostly not far. It may land where it was.
Schedule MoveOne(Schedule schedule, std::mt19937& random);

// Follows the words of `move`, as a reader would.
void Apply(const Move& move, Schedule& schedule);

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SUPPORT_EDITS_H_
