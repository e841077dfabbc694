// OFFLOAD and RELOAD, from a schedule's text to a checked Plan.

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "pipeloom/ir/plan_io.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/lowering/plan_checker.h"
#include "pipeloom/lowering/repair.h"
#include "pipeloom/lowering/rewrites.h"
#include "pipeloom/lowering/validate_plan.h"
#include "tests/support/edits.h"
#include "tests/support/environment.h"
#include "tests/support/offloads.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

using testing::ElementsAre;

Schedule SomeOffloading(std::mt19937& random) {
  Schedule schedule = SomeSchedule(random);
  while (!HasBackward(schedule)) schedule = SomeSchedule(random);
  return WithOffloads(schedule, random);
}

Timeline TimeOf(const std::string& row, double copy) {
  return Must(Simulate(Must(ParseSchedule(row)), {.offload = copy}));
}

TEST(CopiesTest, MemoryIsFreeOnceTheCopyHasEnded) {
  const std::string row =
      "0F0,0OFFLOAD0,0F1,0OFFLOAD1,0F2,0B2,0RELOAD1,0B1,0RELOAD0,0B0";
  EXPECT_THAT(TimeOf(row, 0).peak_memory, ElementsAre(1));
  EXPECT_THAT(TimeOf(row, 1).peak_memory, ElementsAre(2));
  EXPECT_THAT(TimeOf(row, 1.5).peak_memory, ElementsAre(3));
  EXPECT_THAT(TimeOf(row, 1).host_memory, ElementsAre(2));
}

TEST(CopiesTest, OnlyABackwardWaitsForACopy) {
  EXPECT_EQ(TimeOf("0F0,0OFFLOAD0,0F1,0RELOAD0,0B1,0B0", 1).step, 6);
  EXPECT_EQ(TimeOf("0F0,0OFFLOAD0,0F1,0B1,0RELOAD0,0B0", 1).step, 7);
  // Copies take turns.
  EXPECT_EQ(TimeOf("0F0,0OFFLOAD0,0RELOAD0,0B0", 5).step, 13);
}

TEST(CopiesTest, ValidSchedulesAreStoredAndLowered) {
  for (int seed = 0; seed < Seeds(60); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = SomeOffloading(random);
    ASSERT_OK(Verify(schedule));
    for (const auto format : {ScheduleFormat::kJson, ScheduleFormat::kProto}) {
      EXPECT_EQ(
          Must(ParseSchedule(Must(SerializeSchedule(schedule, format)))).rows,
          schedule.rows);
    }
    Costs costs = SomeCosts(random, schedule.num_stages());
    costs.offload = 0.5 * (seed % 5);
    const Plan plan =
        Must(Lower(schedule, {.costs = costs,
                              .send_shapes = seed % 3 == 0,
                              .streams = seed % 2 == 0 ? StreamMode::kOne
                                                       : StreamMode::kLink}));
    EXPECT_EQ(Must(ParsePlan(Must(SerializePlan(plan, PlanFormat::kJson)))),
              plan);
    EXPECT_THAT(
        WithoutMessages(Must(ScheduleOf(plan))).rows[0],
        testing::UnorderedElementsAreArray(WithoutMessages(schedule).rows[0]));
    EXPECT_FALSE(HasCopies(ForwardOnly(schedule)));
    EXPECT_OK(Verify(SplitPairs(schedule)));
  }
}

TEST(CopiesTest, WhatVerifiesLowersAndWhatDoesNotIsRepaired) {
  int repaired = 0;
  for (int seed = 0; seed < Seeds(80); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Schedule schedule = MoveOne(SomeOffloading(random), random);
    if (!Verify(schedule).ok()) {
      schedule = Must(Repair(schedule)).schedule;
      ++repaired;
    }
    EXPECT_OK(Lower(schedule));
  }
  EXPECT_GT(repaired, 5);
}

TEST(CopiesTest, NoStepCanBeLeftOut) {
  std::mt19937 random(0);
  const Schedule schedule =
      WithOffloads(Must(ParseSchedule("0F0,0F1,0F2,0I0,0W0,0B1,0B2\n"
                                      "1F0,1B0,1F1,1F2,1I1,1I2,1W1,1W2")),
                   random);
  const Plan plan = Must(Lower(schedule, {.costs = {.offload = 1}}));
  for (int rank = 0; rank < plan.num_ranks(); ++rank) {
    for (int at = 0; at < plan.ranks[rank].steps.size(); ++at) {
      Plan broken = plan;
      std::vector<PlanStep>& steps = broken.ranks[rank].steps;
      steps.erase(steps.begin() + at);
      EXPECT_FALSE(CheckPlan(broken).ok())
          << ToString(plan.ranks[rank].steps[at]);
    }
  }
}

}  // namespace
}  // namespace pipeloom::test
