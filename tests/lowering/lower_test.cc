#include "pipeloom/lowering/lower.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/lowering/rewrites.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/environment.h"
#include "tests/support/mutants.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

using ::testing::ElementsAre;

std::string Text(const std::vector<Action>& row) {
  return absl::StrJoin(row, " ", absl::StreamFormatter());
}

std::vector<Action> ActionsOf(const RankPlan& plan, StepKind kind) {
  std::vector<Action> actions;
  for (const PlanStep& step : plan.steps) {
    if (step.kind == kind) actions.push_back(step.action);
  }
  return actions;
}

int PositionOf(const RankPlan& plan, StepKind kind, const std::string& action) {
  const auto found =
      std::ranges::find_if(plan.steps, [&](const PlanStep& step) {
        return step.kind == kind && ToString(step.action) == action;
      });
  EXPECT_NE(found, plan.steps.end()) << action;
  return static_cast<int>(found - plan.steps.begin());
}

TEST(PlaceMessagesTest, GivesCrossingMessagesOneOrderAtBothEnds) {
  const Schedule placed = Must(
      PlaceMessages(Must(ParseSchedule("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1")),
                    {.forward = {3.0, 1.0}}));
  EXPECT_EQ(Text(placed.rows[0]),
            "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1");
  EXPECT_EQ(Text(placed.rows[1]),
            "1RECV_F0 1F0 1B0 1RECV_F1 1SEND_B0 1F1 1B1 1SEND_B1");
}

TEST(PlaceMessagesTest, StagesOnOneRankNeedNoMessage) {
  EXPECT_FALSE(
      HasMessages(Must(PlaceMessages(Must(LoadSchedule("zb-v:p=1,m=3"))))));
}

TEST(PlaceMessagesTest, AnyCostsGiveASafeOrderForAnySchedule) {
  constexpr double kTimes[] = {0, 1e-90, 0.25, 1, 1, 3, 1e90};
  for (int seed = 0; seed < Seeds(300); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = RandomSchedule(random);
    const auto time = [&] { return kTimes[random() % std::size(kTimes)]; };
    const Costs costs = {.forward = time(),
                         .backward_input = time(),
                         .backward_weight = time(),
                         .comm = time()};
    const Schedule placed = Must(PlaceMessages(schedule, costs));
    ASSERT_OK(Verify(placed, Queues::kRank));
    ASSERT_EQ(WithoutMessages(placed), WithoutMessages(schedule));
    const CollectiveOptions everything = {
        .data_parallel = true,
        .tied_stages = {{0, schedule.num_stages() - 1},
                        {schedule.num_stages() / 2, 0}},
        .gradient_norm = true,
        .norm_groups = 1,
        .share_loss = true};
    ASSERT_OK(Lower(schedule, {.costs = costs,
                               .send_shapes = seed % 2 == 0,
                               .collectives = everything}));
    ASSERT_OK(
        Lower(InsertSharding(placed, {.reduce_grad = true, .unshard = true})));
    ASSERT_OK(Lower(ForwardOnly(schedule)));
  }
}

TEST(PlaceMessagesTest, RefusesBadInput) {
  EXPECT_FALSE(PlaceMessages({}).ok());
  EXPECT_THAT(PlaceMessages(Must(ParseSchedule("0F0,0B0\n1F0"))),
              FailsWith("1B0"));
  EXPECT_THAT(
      PlaceMessages(Must(LoadSchedule("1f1b:p=2,m=2")), {.forward = -1.0}),
      FailsWith("forward"));
}

TEST(LowerTest, KeepsAFilesMessageOrder) {
  const Plan plan = Must(Lower(Must(
      ParseSchedule("0F0,0F1,0SEND_F1,0SEND_F0,0RECV_B0,0RECV_B1,0B0,0B1\n"
                    "1RECV_F1,1RECV_F0,1F0,1F1,1B0,1B1,1SEND_B0,1SEND_B1"))));
  EXPECT_EQ(Text(ActionsOf(plan.ranks[0], StepKind::kTransfer)),
            "0SEND_F1 0SEND_F0 0RECV_B0 0RECV_B1");
}

TEST(LowerTest, RefusesAnUnsafeOrderAndPointsToReorder) {
  const Schedule schedule = Must(
      ParseSchedule("0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
                    "1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1"));
  EXPECT_THAT(Lower(schedule),
              testing::AllOf(FailsWith("deadlock"), FailsWith("--reorder")));
  EXPECT_OK(Lower(Must(PlaceMessages(schedule))));
}

TEST(LowerTest, AllocatesAReceiveBeforeTheComputeThatItOverlaps) {
  const RankPlan rank =
      Must(Lower(Must(LoadSchedule("gpipe:p=2,m=4")))).ranks[1];
  EXPECT_LT(PositionOf(rank, StepKind::kAllocate, "1RECV_F2"),
            PositionOf(rank, StepKind::kCompute, "1F1"));
}

TEST(LowerTest, SlotsAndEventsDoNotGrowWithTheMicrobatches) {
  for (const std::string name : {"1f1b", "interleaved", "zb-h1", "zb-v"}) {
    const Plan few = Must(Lower(Must(LoadSchedule(name + ":p=4,m=32"))));
    const Plan many = Must(Lower(Must(LoadSchedule(name + ":p=4,m=256"))));
    for (int rank = 0; rank < 4; ++rank) {
      EXPECT_EQ(many.ranks[rank].num_slots, few.ranks[rank].num_slots) << name;
      EXPECT_EQ(many.ranks[rank].num_events, few.ranks[rank].num_events)
          << name;
    }
  }
}

TEST(LowerTest, OnlyAPlanThatAsksSendsShapes) {
  const Schedule schedule = Must(LoadSchedule("zb-v:p=2,m=3"));
  EXPECT_THAT(ActionsOf(Must(Lower(schedule)).ranks[0], StepKind::kShapes),
              testing::IsEmpty());
  const RankPlan announced =
      Must(Lower(schedule, {.send_shapes = true})).ranks[0];
  EXPECT_EQ(ActionsOf(announced, StepKind::kShapes),
            ActionsOf(announced, StepKind::kTransfer));
}

TEST(LowerTest, OnTheHostAReductionStartsBeforeTheOtherStageHasFinished) {
  const RankPlan rank =
      Must(Lower(Must(LoadSchedule("interleaved:p=2,m=4,v=2")),
                 {.collectives = {.data_parallel = true,
                                  .reduce_at_once = true}}))
          .ranks[0];
  const auto first = [&](StepKind kind) {
    return std::ranges::find(rank.steps, kind, &PlanStep::kind) -
           rank.steps.begin();
  };
  EXPECT_GT(first(StepKind::kAllReduce),
            PositionOf(rank, StepKind::kCompute, "2B3"));
  EXPECT_LT(first(StepKind::kAllReduce),
            PositionOf(rank, StepKind::kCompute, "0B3"));
  EXPECT_GT(first(StepKind::kFinish),
            PositionOf(rank, StepKind::kCompute, "0B3"));
}

TEST(LowerTest, ASkipIsAMessageLikeAnyOther) {
  Schedule schedule = Must(LoadSchedule("1f1b:p=3,m=1"));
  schedule.skips = {{0, 2}};
  EXPECT_EQ(
      Text(ActionsOf(Must(Lower(schedule)).ranks[0], StepKind::kTransfer)),
      "0SEND_F0 0SEND_F0@2 0RECV_B0@2 0RECV_B0");
}

TEST(LowerTest, RefusesATiedWeightOnNoStage) {
  const Schedule schedule = Must(LoadSchedule("1f1b:p=2,m=1"));
  EXPECT_THAT(Lower(schedule, {.collectives = {.tied_stages = {{0, 2}}}}),
              FailsWith("on stage 2"));
}

TEST(DigestTest, IgnoresTheNameAlone) {
  const Plan plan = Must(Lower(Must(LoadSchedule("1f1b:p=2,m=3"))));
  Plan renamed = plan;
  renamed.name = "other";
  EXPECT_EQ(Digest(renamed), Digest(plan));
  EXPECT_NE(Digest(Must(Lower(Must(LoadSchedule("gpipe:p=2,m=3"))))),
            Digest(plan));
}

TEST(RewritesTest, ShardingSurroundsEachStagesComputeAndFollowsItsSends) {
  const Schedule placed =
      Must(PlaceMessages(Must(LoadSchedule("1f1b:p=2,m=1"))));
  const Schedule sharded =
      InsertSharding(placed, {.reduce_grad = true, .unshard = true});
  EXPECT_EQ(Text(sharded.rows[1]),
            "1RECV_F0 1UNSHARD 1F0 1B0 1SEND_B0 1REDUCE_GRAD 1RESHARD");
  EXPECT_EQ(InsertSharding(sharded, {.reduce_grad = true, .unshard = true}),
            sharded);
}

TEST(RewritesTest, ForwardOnlyKeepsTheForwardsOfPairs) {
  const Schedule schedule =
      Must(ParseSchedule("0UNSHARD,0F0,(0F1;0B0)OVERLAP_F_B,0B1"));
  EXPECT_THAT(ForwardOnly(schedule).rows[0],
              ElementsAre(Action::F(0, 0), Action::F(0, 1)));
}

}  // namespace
}  // namespace pipeloom::test
