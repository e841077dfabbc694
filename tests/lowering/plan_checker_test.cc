#include "pipeloom/lowering/plan_checker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "pipeloom/lowering/lower.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

using Steps = std::vector<PlanStep>;

Plan PlanOf(const std::string& name, const LowerOptions& options = {}) {
  return Must(Lower(Must(LoadSchedule(name)), options));
}

Plan PlanWithEverything(bool send_shapes) {
  return PlanOf("zb-v:p=3,m=4", {.send_shapes = send_shapes,
                                 .collectives = {.data_parallel = true,
                                                 .tied_stages = {{0, 2}},
                                                 .gradient_norm = true,
                                                 .share_loss = true}});
}

Steps::iterator Find(Steps& steps, StepKind kind, const std::string& action) {
  return std::ranges::find_if(steps, [&](const PlanStep& step) {
    return step.kind == kind && ToString(step.action) == action;
  });
}

// Exchanges the names of two messages in every step of one rank.
void SwapMessages(Steps& steps, const Action& a, const Action& b) {
  for (PlanStep& step : steps) {
    if (step.action == a || step.action == b)
      step.action = step.action == a ? b : a;
  }
}

TEST(PlanCheckerTest, NoStepCanBeLeftOut) {
  for (const bool send_shapes : {false, true}) {
    const Plan plan = PlanWithEverything(send_shapes);
    for (int rank = 0; rank < plan.num_ranks(); ++rank) {
      for (int position = 0; position < plan.ranks[rank].steps.size();
           ++position) {
        Plan broken = plan;
        Steps& steps = broken.ranks[rank].steps;
        if (steps[position].kind == StepKind::kCompute &&
            IsSharding(steps[position].action.kind))
          continue;
        const std::string step = ToString(steps[position]);
        steps.erase(steps.begin() + position);
        EXPECT_FALSE(CheckPlan(broken).ok())
            << "rank " << rank << ", step " << position << ": " << step;
      }
    }
  }
}

TEST(PlanCheckerTest, NamesAReadThatRacesWithItsReceive) {
  Plan plan = PlanOf("1f1b:p=2,m=2");
  Steps& steps = plan.ranks[1].steps;
  steps.erase(Find(steps, StepKind::kCompute, "1F0") - 1);
  EXPECT_THAT(CheckPlan(plan), testing::AllOf(FailsWith("rank 1"),
                                              FailsWith("(1F0): it races")));
}

TEST(PlanCheckerTest, NamesTheLowestFaultyRankOfAPlanThatThreadsShare) {
  Plan plan = PlanOf("zb-v:p=16,m=1024");
  EXPECT_TRUE(plan == PlanOf("zb-v:p=16,m=1024"));
  for (int rank : {15, 14, 3}) {
    plan.ranks[rank].steps.front().stream = StreamId::kComm;
    EXPECT_THAT(CheckPlan(plan),
                FailsWith("rank " + std::to_string(rank) + ", step 0"));
  }
}

TEST(PlanCheckerTest, NamesASlotReleasedInFlight) {
  Plan plan = PlanOf("gpipe:p=2,m=2");
  Steps& steps = plan.ranks[0].steps;
  const auto release = Find(steps, StepKind::kRelease, "0SEND_F0");
  std::rotate(Find(steps, StepKind::kTransfer, "0SEND_F0") + 1, release,
              release + 1);
  EXPECT_THAT(CheckPlan(plan), FailsWith("of 0SEND_F0): it races"));
}

TEST(PlanCheckerTest, NamesASlotThatIsStillInUse) {
  Plan plan = PlanOf("gpipe:p=2,m=2");
  Steps& steps = plan.ranks[0].steps;
  Find(steps, StepKind::kHold, "0SEND_F1")->index =
      Find(steps, StepKind::kHold, "0SEND_F0")->index;
  EXPECT_THAT(CheckPlan(plan), FailsWith("still in use"));
}

TEST(PlanCheckerTest, NamesASendThatMeetsAnotherMessagesReceive) {
  Plan plan = PlanOf("gpipe:p=2,m=2");
  SwapMessages(plan.ranks[1].steps, Action::Recv({0, 1, 0}),
               Action::Recv({0, 1, 1}));
  SwapMessages(plan.ranks[1].steps, Action::F(1, 0), Action::F(1, 1));
  EXPECT_THAT(CheckPlan(plan), FailsWith("meets another message"));
}

// Each rank's steps are sound, but they come from two different total orders.
TEST(PlanCheckerTest, PrintsTheCycleOfADeadlock) {
  Plan plan = PlanOf("1f1b:p=2,m=2");
  plan.ranks[1] =
      PlanOf("1f1b:p=2,m=2", {.costs = {.forward = {9.0, 1.0}}}).ranks[1];
  EXPECT_THAT(CheckPlan(plan),
              testing::AllOf(FailsWith("deadlock"), FailsWith("0SEND_F1"),
                             FailsWith("1SEND_B0")));
}

TEST(PlanCheckerTest, RefusesCollectivesInDifferentOrders) {
  Plan plan =
      PlanOf("1f1b:p=2,m=1",
             {.collectives = {.gradient_norm = true, .share_loss = true}});
  for (PlanStep& step : plan.ranks[1].steps) {
    if (step.kind >= StepKind::kPrepare && step.kind <= StepKind::kFinish)
      step.index = 1 - step.index;
  }
  EXPECT_THAT(CheckPlan(plan), FailsWith("deadlock"));
}

TEST(PlanCheckerTest, RefusesAnyNumberOutOfRange) {
  EXPECT_FALSE(CheckPlan({}).ok());
  const Plan plan = PlanWithEverything(false);
  for (int seed = 0; seed < Seeds(500); ++seed) {
    std::mt19937 random(seed);
    Plan broken = plan;
    RankPlan& rank = broken.ranks[random() % plan.num_ranks()];
    PlanStep& step = rank.steps[random() % rank.steps.size()];
    std::vector<int*> fields = {&broken.num_microbatches, &broken.placement[1],
                                &rank.num_slots, &rank.num_events,
                                &broken.collectives[0].ranks[0]};
    if (step.index != kNone) fields.push_back(&step.index);
    if (step.action.microbatch != kNone)
      fields.insert(fields.end(),
                    {&step.action.stage, &step.action.microbatch});
    if (step.action.other_stage != kNone)
      fields.push_back(&step.action.other_stage);
    *fields[random() % fields.size()] = random() % 2 == 0 ? -2 : 2000000000;
    EXPECT_FALSE(CheckPlan(broken).ok()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace pipeloom::test
