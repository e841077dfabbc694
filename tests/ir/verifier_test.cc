#include "pipeloom/ir/verifier.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "ir/src/formats/action_text.h"
#include "pipeloom/ir/limits.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

using ::testing::DoubleEq;
using ::testing::ElementsAre;

Schedule Csv(std::string_view text) { return Must(ParseSchedule(text)); }

std::string Codes(const Faults& faults) {
  std::string codes;
  for (const Diagnostic& error : faults.errors.kept())
    codes += (codes.empty() ? "" : " ") + ToString(error.code);
  return codes;
}

std::vector<std::string> Cycle(const Schedule& schedule, const Faults& faults) {
  std::vector<std::string> names;
  for (ActionRef step : faults.errors.kept().at(0).cycle)
    names.push_back(ToString(schedule.at(step)));
  return names;
}

constexpr char kBothSendFirst[] =
    "0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
    "1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1";

// `codes` lists every diagnostic, so an echo fails the case.
TEST(VerifierTest, ReportsEachFaultOnce) {
  constexpr struct {
    std::string_view csv, codes, text;
  } kCases[] = {
      {"0F0,0F1,0B0", "missing-action", "0B1 is missing"},
      {"0F0,0I0", "missing-action", "add 0W0 to rank 0's row, after 0I0"},
      {"0F0,0W0", "missing-action", "add 0I0 to rank 0's row, after 0F0"},
      {"0F0,0B0,0B1", "missing-action", "add 0F1 to rank 0's row, after 0B0"},
      {"0F0,0B0\n2F0,2B0", "missing-action", "stage 1 has no compute"},
      {"0F0,0F2", "missing-action", "microbatch 1 has no compute"},
      {"0F0,0F1,0F2,0F3,0F4,0B4", "missing-action",
       "stage 0 has gaps in 3 more microbatches: 1, 2, 3"},
      {"0F0,0B0,0F900\n1F0,1B0\n2F0,2B0", "missing-action",
       "microbatches 1 to 900 have only 1 compute"},
      {"0F9000000", "missing-action", "look for a mistyped number"},
      {"0F0,0F0,0B0", "duplicate-action", "action 1: 0F0 appears twice"},
      {"0F0,0B0,0I0", "duplicate-action", "0I0 repeats work of 0B0"},
      {"0F0,0F1,(0F1;0B0)OVERLAP_F_B,0B1", "duplicate-action",
       "repeats work of 0F1"},
      {"0B0,0F0\n1F0,1B0", "order", "0B0 needs 0F0"},
      {"0F0,0W0,0I0", "order", "0W0 needs 0I0"},
      {"1F0,0F0,1B0,0B0", "order", "1F0 needs 0F0"},
      {"(0F0;0B0)OVERLAP_F_B", "order", "needs its own result"},
      {"0SEND_F0,0F0\n1RECV_F0,1F0", "order", "0SEND_F0 needs 0F0"},
      {"0F0,0SEND_F0\n1F0,1RECV_F0", "order", "1F0 needs 1RECV_F0"},
      {"0F0,0F1,1B1,0B0,0B1\n1F0,1F1,1B0", "placement",
       "1B1 is on rank 0, but stage 1 lives on rank 1"},
      {"0F0,0B0\n0F0,0B0", "placement", "rank 1 has no stage of its own"},
      {"0F0,0SEND_F0\n1F0", "unmatched-message", "0SEND_F0 has no 1RECV_F0"},
      {"0F0\n1RECV_F0,1F0", "unmatched-message", "add 0SEND_F0 to rank 0's"},
      {"0F0,0SEND_F0", "unmatched-message", "beyond the pipeline's end"},
      {"0RECV_F0,0F0", "unmatched-message", "receives no activations"},
      {"0F0,0SEND_F0,1RECV_F0,1F0", "unmatched-message", "both on rank 0"},
      {"0F0,0SEND_F0,0RECV_B0\n1RECV_F0,1F0,1SEND_B0", "unmatched-message",
       "there is no backward"},
      {"0F0,0SEND_F0,0B0\n1RECV_F0,1F0,1B0", "missing-action",
       "1SEND_B0 and 0RECV_B0 are missing"},
      {"0F0,0SEND_F0,0F1,0SEND_F1\n1RECV_F1,1RECV_F0,1F0,1F1",
       "message-mismatch", "0SEND_F0 meets 1RECV_F1 on rank 1"},
      {"0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", "deadlock",
       "0B0 on rank 0 and 1F1 on rank 1 wait for each other"},
      {kBothSendFirst, "deadlock", "0SEND_F1 on rank 0 and 1SEND_B0 on rank 1"},
      {"0UNSHARD,0F0,0RESHARD,0I0,0W0", "order",
       "0I0 computes on a stage whose weights are sharded"},
      {"0F0,0UNSHARD,0B0,0RESHARD", "order", "move 0UNSHARD before 0F0"},
      {"0UNSHARD,0F0,0UNSHARD,0B0", "duplicate-action", "unsharded already"},
      {"0F0,0I0,0REDUCE_GRAD,0W0", "order", "move 0W0 before 0REDUCE_GRAD"},
      {"0F0,0B0,0REDUCE_GRAD,0REDUCE_GRAD", "duplicate-action", "twice"},
      {"0F0,0REDUCE_GRAD", "order", "no gradient to reduce"},
      // Independent faults are all there.
      {"0F0,0SEND_F0,0F1,0SEND_F1,1SEND_F0\n"
       "1RECV_F1,1RECV_F0,1F0,1F1,1SEND_F0,1SEND_F1\n"
       "2RECV_F0,2RECV_F1,2F0,2F1",
       "placement message-mismatch", "1SEND_F0 is on rank 0"},
      {"0F0,0F0,0F1,0B0,0B1\n1B0,1F0,1F1",
       "duplicate-action missing-action order", "1B1 is missing"},
      {"0F0,0B0,0F1,0B1,0F2,0B2,0F3,0B3\n1F0,1F1,1B0,1B1,1F2,1F3,1B2,1B3",
       "deadlock deadlock", "0B2 on rank 0 and 1F3"},
      {"0F0,0F1,0F2,0F3,0SEND_F1,0SEND_F0,0SEND_F3,0SEND_F2\n"
       "1RECV_F0,1RECV_F1,1RECV_F2,1RECV_F3,1F0,1F1,1F2,1F3",
       "message-mismatch message-mismatch", "0SEND_F3 meets 1RECV_F2"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.csv);
    const Schedule schedule = Csv(c.csv);
    EXPECT_EQ(Codes(FindFaults(schedule)), c.codes) << Verify(schedule);
    EXPECT_THAT(Verify(schedule), FailsWith(c.text));
  }
}

TEST(VerifierTest, GivesTheWaitCycleAndTheLooserModel) {
  const Schedule schedule = Csv(kBothSendFirst);
  const Faults faults = FindFaults(schedule);
  EXPECT_THAT(Cycle(schedule, faults),
              ElementsAre("0SEND_F1", "1RECV_F1", "1SEND_B0", "0RECV_B0"));
  EXPECT_EQ(faults.safe_under, Queues::kDirection);
  EXPECT_THAT(Verify(schedule, Queues::kPair), FailsWith("--reorder"));
  EXPECT_OK(Verify(schedule, Queues::kDirection));
}

TEST(VerifierTest, PicksTheShortestOfSeveralCycles) {
  // 0B0 waits for rank 1, and through it rank 2; it also waits for rank 3,
  // which waits straight back.
  Schedule schedule =
      Csv("0F0,0B0,0F1,0B1\n1F0,1B0,1F1,1B1\n2F0,2B0,2F1,2B1\n3F0,3F1,3B0,3B1");
  EXPECT_THAT(Cycle(schedule, FindFaults(schedule)),
              ElementsAre("2B0", "3B0", "3F1", "2F1"));
  schedule = Csv("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1\n2F0,2F1,2B0,2B1");
  schedule.skips = {{0, 2}};
  EXPECT_THAT(Cycle(schedule, FindFaults(schedule)),
              ElementsAre("0B0", "1B0", "1F1", "0F1"));
}

TEST(VerifierTest, ExplainsARingOfThousandsOfRanksBriefly) {
  constexpr int kRanks = 5000;
  Schedule ring{.num_microbatches = 1};
  for (int stage = 0; stage <= kRanks; ++stage) {
    ring.placement.push_back(stage % kRanks);
    if (stage < kRanks) ring.rows.push_back({Action::F(stage, 0)});
  }
  ring.rows[0].insert(ring.rows[0].begin(), Action::F(kRanks, 0));
  const Faults faults = FindFaults(ring);
  ASSERT_EQ(Codes(faults), "deadlock");
  EXPECT_EQ(faults.errors.kept()[0].cycle.size(), kRanks + 1);
  EXPECT_LT(ToString(faults.errors.kept()[0]).size(), 2000);
}

TEST(VerifierTest, CapsTheList) {
  Schedule schedule = Csv("0F0");
  schedule.rows[0].resize(100, Action::F(0, 0));
  const Faults faults = FindFaults(schedule, {.max_diagnostics = 7});
  EXPECT_EQ(faults.errors.kept().size(), 7);
  EXPECT_EQ(faults.errors.omitted(), 92);
}

TEST(VerifierTest, RefusesBadShapes) {
  EXPECT_THAT(Verify({}), FailsWith("no actions"));
  const Schedule good = Csv("0F0\n1F0\n2F0");
  const auto with_skips = [&](std::vector<Skip> skips) {
    Schedule schedule = good;
    schedule.skips = std::move(skips);
    return Verify(schedule);
  };
  EXPECT_OK(with_skips({{0, 2}}));
  EXPECT_THAT(with_skips({{0, 2}, {0, 2}}), FailsWith("listed twice"));
  EXPECT_THAT(with_skips({{0, 1}}), FailsWith("past the next stage"));
  EXPECT_THAT(with_skips({{2, 0}}), FailsWith("past the next stage"));
  EXPECT_THAT(with_skips({{0, 3}}), FailsWith("does not exist"));
  Schedule schedule = good;
  schedule.rows.emplace_back();
  EXPECT_THAT(Verify(schedule), FailsWith("rank 3 has no stage"));
  schedule = good;
  schedule.num_microbatches = kMaxMicrobatches + 1;
  EXPECT_THAT(Verify(schedule), FailsWith("the limit is"));
}

TEST(VerifierTest, ASkipNeedsItsOwnMessages) {
  Schedule schedule = Csv("0F0,0SEND_F0\n1RECV_F0,1F0,1SEND_F0\n2RECV_F0,2F0");
  schedule.skips = {{0, 2}};
  EXPECT_THAT(Verify(schedule), FailsWith("0SEND_F0@2 and 2RECV_F0@0 are"));
  schedule.rows[0].push_back(Must(ParseAction("0SEND_F0@2")));
  schedule.rows[2].insert(schedule.rows[2].begin(), Action::Recv({0, 2, 0}));
  EXPECT_OK(Verify(schedule));
}

TEST(SimulatorTest, MatchesATimelineWorkedOutByHand) {
  const Costs costs{.forward = {2, 3},
                    .backward_input = 4,
                    .backward_weight = 1,
                    .comm = 0.5,
                    .memory_forward = {10, 20},
                    .memory_input = 2,
                    .memory_weight = {-12, -22}};
  const Timeline timeline =
      Must(Simulate(Csv("0F0,0F1,0B0,0I1,0W1\n1F0,1B0,1F1,1I1,1W1"), costs));
  const auto starts = [&](int rank) {
    std::vector<double> times;
    for (const Interval& interval : timeline.rows[rank])
      times.push_back(interval.start);
    return times;
  };
  EXPECT_THAT(starts(0), ElementsAre(0, 2, 11, 18, 22));
  EXPECT_THAT(starts(1), ElementsAre(2.5, 5.5, 10.5, 13.5, 17.5));
  EXPECT_EQ(timeline.step, 23);
  EXPECT_EQ(timeline.span, 23);
  EXPECT_THAT(timeline.bubble, DoubleEq(1 - 16.0 / 23));
  EXPECT_THAT(timeline.peak_memory, ElementsAre(22, 22));
}

TEST(SimulatorTest, APairWaitsForBothInputsAndCostsBothHalves) {
  const Timeline timeline =
      Must(Simulate(Csv("0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0,1B0,1F1,1B1")));
  EXPECT_EQ(timeline.rows[0][1].start, 4);
  EXPECT_EQ(timeline.rows[1][2].start, 7);
}

TEST(SimulatorTest, OnlyEdgesBetweenRanksCostADelay) {
  EXPECT_EQ(Must(Simulate(Csv("0F0,1F0\n2F0"), {.comm = 10})).step, 13);
}

TEST(SimulatorTest, TimesMessagesInTheStrictestSafeQueues) {
  const Timeline timeline = Must(Simulate(Csv(kBothSendFirst), {.comm = 0.25}));
  EXPECT_EQ(timeline.step, 9.5);
  EXPECT_EQ(timeline.rows[1][4].start, 2.25);
  EXPECT_EQ(timeline.rows[1][4].end, 2.5);
}

TEST(SimulatorTest, RefusesFaultyComputeAndCosts) {
  EXPECT_THAT(Simulate(Csv("0F0,0I0")), FailsWith("0W0 is missing"));
  EXPECT_THAT(Simulate(Csv("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1")),
              FailsWith("deadlock"));
  EXPECT_THAT(Simulate(Csv("0F0"), {.forward = {1, 2}}),
              FailsWith("lists 2 values"));
  EXPECT_THAT(Simulate(Csv("0F0"), {.comm = -1}), FailsWith("negative"));
  EXPECT_EQ(Must(Simulate(Csv("0F0"), {.forward = 0})).bubble, 0);
}

}  // namespace
}  // namespace pipeloom::test
