// Valid schedules that no generator would write.

#ifndef PIPELOOM_TESTS_SUPPORT_RANDOM_SCHEDULE_H_
#define PIPELOOM_TESTS_SUPPORT_RANDOM_SCHEDULE_H_

#include <random>

#include "pipeloom/ir/schedule.h"

namespace pipeloom::test {

struct RandomScheduleOptions {
  bool skips = false;
};

// Compute only, on up to 4 ranks: any placement, any order that the dependencies
// allow, and each backward whole or split.
Schedule RandomSchedule(std::mt19937& random, const RandomScheduleOptions& options = {});

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SUPPORT_RANDOM_SCHEDULE_H_
