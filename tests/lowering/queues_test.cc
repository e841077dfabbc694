// A queue for each link, fences, and the cap on message buffers.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "pipeloom/ir/plan_io.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/lowering/plan_checker.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/environment.h"
#include "tests/support/mutants.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

using Steps = std::vector<PlanStep>;
using testing::HasSubstr;

constexpr StreamMode kLink = StreamMode::kLink;

Plan PlanOf(const std::string& name, const LowerOptions& options) {
  return Must(Lower(Must(LoadSchedule(name)), options));
}

std::vector<int> Positions(const Steps& steps, StepKind kind) {
  std::vector<int> positions;
  for (int position = 0; position < steps.size(); ++position) {
    if (steps[position].kind == kind) positions.push_back(position);
  }
  return positions;
}

std::vector<Action> TransfersOf(const RankPlan& rank) {
  std::vector<Action> actions;
  for (int position : Positions(rank.steps, StepKind::kTransfer))
    actions.push_back(rank.steps[position].action);
  return actions;
}

Costs RandomCosts(std::mt19937& random, int stages) {
  const auto times = [&] {
    std::vector<double> values(stages);
    for (double& value : values) value = 1 << random() % 5;
    return values;
  };
  return {.forward = times(),
          .backward_input = times(),
          .backward_weight = times(),
          .comm = static_cast<double>(random() % 4)};
}

TEST(QueuesTest, EachLinkGetsOneAndTheHostsKeepTheirOrder) {
  const Plan one = PlanOf("interleaved:p=3,m=6", {});
  const Plan linked = PlanOf("interleaved:p=3,m=6", {.streams = kLink});
  EXPECT_THAT(LinksOfQueues(one, 0), testing::IsEmpty());
  const std::map<int, Link> expected = {
      {1, {0, 1}}, {2, {0, 2}}, {3, {1, 0}}, {4, {2, 0}}};
  EXPECT_EQ(LinksOfQueues(linked, 0), expected);
  for (int rank = 0; rank < 3; ++rank)
    EXPECT_EQ(TransfersOf(linked.ranks[rank]), TransfersOf(one.ranks[rank]));
  EXPECT_NE(Digest(linked), Digest(one));
}

// Lower() fails unless its Plan passes CheckPlan() on the same terms.
TEST(QueuesTest, AnyOptionsGiveACheckedPlanWithinTheCap) {
  for (int seed = 0; seed < Seeds(600); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = RandomSchedule(random);
    LowerOptions options = {.send_shapes = random() % 4 == 0,
                            .collectives = {.data_parallel = random() % 2 == 0,
                                            .reduce_at_once = random() % 4 == 0,
                                            .gradient_norm = true},
                            .streams = static_cast<StreamMode>(random() % 2),
                            .fence = static_cast<Fence>(random() % 3),
                            .paired_groups = random() % 2 == 0};
    const int cap = MostBuffers(Must(Lower(schedule, options))) +
                    static_cast<int>(random() % 3);
    options.costs = RandomCosts(random, schedule.num_stages());
    ASSERT_OK(Lower(schedule, options));
    options.max_buffers = cap;
    ASSERT_LE(MostBuffers(Must(Lower(schedule, options))), cap);
  }
}

TEST(BufferCapTest, HoldsBackAFastSender) {
  LowerOptions options = {.costs = {.forward = {1.0, 10.0}}};
  EXPECT_GT(MostBuffers(PlanOf("gpipe:p=2,m=32", options)), 25);
  options.max_buffers = 4;
  const Plan capped = PlanOf("gpipe:p=2,m=32", options);
  EXPECT_EQ(MostBuffers(capped), 4);
  EXPECT_THAT(CheckPlan(capped, {.max_buffers = 3}),
              FailsWith("has 4 message buffers, and may have 3"));
}

TEST(BufferCapTest, RefusesACapThatNoOrderMeets) {
  const auto plan =
      Lower(Must(LoadSchedule("1f1b:p=2,m=4")), {.max_buffers = 0});
  EXPECT_TRUE(absl::IsResourceExhausted(plan.status()));
  EXPECT_THAT(plan, FailsWith("may hold 0 message buffers"));
}

TEST(ReductionsTest, OnOneQueueTheyFollowTheLastMessage) {
  const Plan plan =
      PlanOf("interleaved:p=2,m=4", {.collectives = {.data_parallel = true}});
  for (const RankPlan& rank : plan.ranks) {
    EXPECT_THAT(Positions(rank.steps, StepKind::kAllReduce),
                testing::AllOf(
                    testing::SizeIs(2),
                    testing::Each(testing::Gt(
                        Positions(rank.steps, StepKind::kTransfer).back()))));
  }
}

TEST(ReductionsTest, BesideLinksTheFirstOverlapsTheOtherStagesBackward) {
  const Steps steps =
      PlanOf("interleaved:p=2,m=4",
             {.collectives = {.data_parallel = true}, .streams = kLink})
          .ranks[0]
          .steps;
  const int last_message = Positions(steps, StepKind::kTransfer).back();
  EXPECT_THAT(Positions(steps, StepKind::kAllReduce),
              testing::ElementsAre(testing::Lt(last_message),
                                   testing::Gt(last_message)));
}

TEST(QueueCheckerTest, NoWaitCanBeLeftOut) {
  const Plan plan =
      PlanOf("zb-v:p=3,m=4",
             {.collectives = {.data_parallel = true}, .streams = kLink});
  for (int rank = 0; rank < plan.num_ranks(); ++rank) {
    for (int position : Positions(plan.ranks[rank].steps, StepKind::kWait)) {
      Plan broken = plan;
      Steps& steps = broken.ranks[rank].steps;
      steps.erase(steps.begin() + position);
      EXPECT_THAT(CheckPlan(broken), FailsWith("it races"))
          << "rank " << rank << ", step " << position;
    }
  }
}

TEST(QueueCheckerTest, NoStepCanTakeAnotherQueue) {
  const Plan plan =
      PlanOf("1f1b:p=3,m=3",
             {.collectives = {.gradient_norm = true}, .streams = kLink});
  for (int position = 0; position < plan.ranks[1].steps.size(); ++position) {
    for (int queue : {-1, 0, 1, 2, 3, 4, 5, 2000000000}) {
      Plan broken = plan;
      PlanStep& step = broken.ranks[1].steps[position];
      step.queue = queue;
      EXPECT_EQ(CheckPlan(broken).ok(), broken == plan)
          << ToString(step) << ", step " << position << ", queue " << queue;
    }
  }
}

TEST(QueueCheckerTest, BothEndsOfALinkMustHaveItsQueue) {
  Plan plan = PlanOf("1f1b:p=2,m=2", {.streams = kLink});
  plan.ranks[1] = PlanOf("1f1b:p=2,m=2", {}).ranks[1];
  EXPECT_THAT(CheckPlan(plan), FailsWith("only one end has a queue"));
}

TEST(QueueCheckerTest, PairedGroupsMustBeAlikeAtBothEnds) {
  Plan plan = PlanOf("interleaved:p=2,m=4", {.paired_groups = true});
  Steps& steps = plan.ranks[1].steps;
  const auto group = std::ranges::find_if(steps, &PlanStep::group_continues);
  ASSERT_NE(group, steps.end());
  group->group_continues = false;
  EXPECT_OK(CheckPlan(plan));
  EXPECT_THAT(CheckPlan(plan, {.paired_groups = true}),
              FailsWith("its group differs"));
}

TEST(StoredQueuesTest, OnlyAPlanWithQueuesIsVersion2) {
  const Plan linked = PlanOf("zb-v:p=3,m=3", {.streams = kLink});
  for (PlanFormat format : {PlanFormat::kJson, PlanFormat::kProto})
    EXPECT_EQ(Must(ParsePlan(Must(SerializePlan(linked, format)))), linked);
  const std::string text = Must(SerializePlan(linked, PlanFormat::kJson));
  EXPECT_THAT(ParsePlan(absl::StrReplaceAll(
                  text, {{R"("version": 2)", R"("version": 1)"}})),
              FailsWith("a queue needs format version 2"));
  EXPECT_THAT(
      Must(SerializePlan(PlanOf("zb-v:p=3,m=3", {}), PlanFormat::kJson)),
      HasSubstr(R"("version": 1)"));
}

}  // namespace
}  // namespace pipeloom::test
