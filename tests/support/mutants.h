// Small random schedules, and small random damage to them.

#ifndef PIPELOOM_TESTS_SUPPORT_MUTANTS_H_
#define PIPELOOM_TESTS_SUPPORT_MUTANTS_H_

#include <random>

#include "pipeloom/ir/schedule.h"

namespace pipeloom::test {

struct RandomScheduleOptions {
  // Each allows a feature, which some of the schedules then have.
  bool skips = true;
  bool sharding = true;
  bool forward_only = true;
};

// A schedule that is valid under every queue model: up to 4 ranks, 6 stages
// and 4 microbatches, placed and ordered at random, with B, I, W and
// overlapped pairs. Three in four hold their messages.
Schedule RandomSchedule(std::mt19937& random,
                        const RandomScheduleOptions& options = {});

// Moves, swaps, drops, duplicates or renumbers one action. The result may be
// valid or not.
Schedule Mutate(Schedule schedule, std::mt19937& random);

// A random schedule after one to three mutations, the same on every machine.
Schedule Mutant(int seed, const RandomScheduleOptions& options = {});

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SUPPORT_MUTANTS_H_
