#include "pipeloom/ir/analysis.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/ir/changes.h"
#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/edits.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::Must;

bool IsValid(const Schedule& schedule) {
  return FindFaults(schedule, {.advise = false}).errors.empty();
}

// After a few moves that keep it valid.
Schedule Edited(std::mt19937& random) {
  Schedule schedule = test::SomeSchedule(random);
  for (int tries = 0; tries < 6; ++tries) {
    if (Schedule moved = test::MoveOne(schedule, random); IsValid(moved))
      schedule = std::move(moved);
  }
  return schedule;
}

bool Feeds(const Schedule& schedule, const Action& from, const Action& to) {
  bool feeds = false;
  ForEachPart(from, [&](const Action& a) {
    ForEachPart(to, [&](const Action& b) {
      const bool forward = a.kind == ActionKind::kForward;
      const Skip edge =
          forward ? Skip{a.stage, b.stage} : Skip{b.stage, a.stage};
      feeds |= a.microbatch == b.microbatch &&
               forward == (b.kind == ActionKind::kForward) &&
               a.kind != ActionKind::kBackwardWeight &&
               b.kind != ActionKind::kBackwardWeight &&
               (edge.destination == edge.source + 1 ||
                std::ranges::count(schedule.skips, edge) > 0);
    });
  });
  return feeds;
}

bool FollowsOnItsRank(const Schedule& schedule, ActionRef first,
                      ActionRef second) {
  const auto row = schedule.rows[first.rank].begin();
  return first.rank == second.rank && first.index < second.index &&
         std::none_of(
             row + first.index + 1, row + second.index,
             [](const Action& action) { return IsCompute(action.kind); });
}

// Whether `later` starts later once the stage of `earlier` takes a little
// longer.
bool Delays(const Schedule& schedule, Costs costs, ActionRef earlier,
            ActionRef later) {
  const double before =
      Must(Simulate(schedule, costs)).rows[later.rank][later.index].start;
  const Action& action = schedule.at(earlier);
  for (PerStage* cost :
       {&costs.forward, &costs.backward_input, &costs.backward_weight}) {
    std::vector<double> values(schedule.num_stages());
    for (int stage = 0; stage < values.size(); ++stage)
      values[stage] = (*cost)[stage] + (stage == action.stage ? 1.0 / 1024 : 0);
    *cost = values;
  }
  return Must(Simulate(schedule, costs)).rows[later.rank][later.index].start >
         before;
}

TEST(AnalysisTest, TheCriticalPathIsAChainOfDependenciesThatAddsUpToTheStep) {
  int held = 0;
  for (int seed = 0; seed < test::Seeds(300); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = Edited(random);
    const Costs costs = test::SomeCosts(random, schedule.num_stages());
    const Analysis analysis = Must(Analyze(schedule, costs));
    double time = 0;
    std::optional<ActionRef> previous;
    for (const auto& [at, via, delay] : analysis.critical_path) {
      ASSERT_TRUE(IsCompute(schedule.at(at).kind));
      if (via == Cause::Kind::kRank) {
        ASSERT_TRUE(!previous || FollowsOnItsRank(schedule, *previous, at));
      } else if (via == Cause::Kind::kInput) {
        ASSERT_TRUE(previous &&
                    Feeds(schedule, schedule.at(*previous), schedule.at(at)));
        time += costs.comm;
      } else {
        ASSERT_TRUE(HasMessages(schedule) && delay >= costs.comm);
        ASSERT_TRUE(!previous || Delays(schedule, costs, *previous, at));
        time += delay;
        ++held;
      }
      ASSERT_EQ(time, analysis.timeline.rows[at.rank][at.index].start);
      time += costs.Duration(schedule.at(at));
      previous = at;
    }
    ASSERT_EQ(time, Must(Simulate(schedule, costs)).step);
    for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
      const RankAnalysis& r = analysis.ranks[rank];
      ASSERT_EQ(r.busy + r.warm_up + r.activations + r.gradients + r.held +
                    r.transfers + r.drain,
                time);
      ASSERT_EQ(r.alive.size(), analysis.timeline.peak_memory[rank]);
    }
  }
  EXPECT_GT(held, 0);
}

TEST(AnalysisTest, AnEditCostsWhatUndoingItGains) {
  int costly = 0;
  for (int seed = 0; seed < test::Seeds(300); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule before = test::SomeSchedule(random);
    const Costs costs = test::SomeCosts(random, before.num_stages());
    Schedule after = before;
    for (int tries = 0; tries < 50 && (after == before || !IsValid(after));
         ++tries)
      after = test::MoveOne(before, random);
    if (after == before || !IsValid(after)) continue;
    std::vector<Change> changes = FindChanges(before, after);
    CostChanges(before, after, costs, changes);
    ASSERT_EQ(changes.size(), 1);
    const Timeline was = Must(Simulate(before, costs)),
                   now = Must(Simulate(after, costs));
    ASSERT_EQ(changes[0].cost.state, ChangeCost::State::kKnown);
    ASSERT_EQ(changes[0].cost.step, now.step - was.step);
    ASSERT_EQ(changes[0].cost.memory, now.most_memory() - was.most_memory());
    costly += now.step != was.step;
  }
  EXPECT_GT(costly, 0);
}

TEST(AnalysisTest, EveryKindOfEditIsUndoneExactly) {
  const std::string second = "\n1F0,1B0,1F1,1B1,1F2,1B2";
  const Costs costs = {.backward_weight = 2, .comm = 0.5};
  for (const auto& [a, b] : std::vector<std::pair<std::string, std::string>>{
           {"0F0,0F1,0B0,0F2,0B1,0B2", "0F0,0F1,0I0,0F2,0W0,0B1,0B2"},
           {"0F0,0F1,0F2,0B0,0B1,0B2", "0F0,0F1,(0F2;0B0)OVERLAP_F_B,0B1,0B2"},
           {"0F0,0F1,0B0,0F2,0B1,0B2",
            "0F0,0F1,(0F2;0B0)OVERLAP_F_B,0B1,0B2"}}) {
    for (const bool reverse : {false, true}) {
      SCOPED_TRACE(testing::Message() << a << " " << b);
      const Schedule before = Must(ParseSchedule((reverse ? b : a) + second));
      const Schedule after = Must(ParseSchedule((reverse ? a : b) + second));
      std::vector<Change> changes = FindChanges(before, after);
      CostChanges(before, after, costs, changes);
      ASSERT_EQ(changes.size(), 1);
      const Timeline was = Must(Simulate(before, costs)),
                     now = Must(Simulate(after, costs));
      EXPECT_EQ(changes[0].cost.state, ChangeCost::State::kKnown);
      EXPECT_EQ(changes[0].cost.step, now.step - was.step);
      EXPECT_EQ(changes[0].cost.memory, now.most_memory() - was.most_memory());
    }
  }
}

Schedule Following(Schedule schedule, const Advice& advice,
                   const Costs& costs) {
  if (advice.move) test::Apply(*advice.move, schedule);
  return advice.reorder ? Must(PlaceMessages(schedule, costs)) : schedule;
}

TEST(AdviceTest, WhatIsAdvisedGivesTheFiguresThatWerePromised) {
  int on_step = 0, on_memory = 0;
  for (int seed = 0; seed < test::Seeds(50); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = Edited(random);
    const Costs costs = test::SomeCosts(random, schedule.num_stages());
    const Analysis analysis = Must(Analyze(schedule, costs));
    if (const auto advice = AdviseOnStep(schedule, analysis, costs)) {
      const Schedule better = Following(schedule, *advice, costs);
      ASSERT_OK(Verify(better));
      ASSERT_EQ(Must(Simulate(better, costs)).step, advice->figures.step);
      ASSERT_LT(advice->figures.step, analysis.timeline.step);
      ++on_step;
    }
    if (const auto advice = AdviseOnMemory(schedule, analysis, costs, 0)) {
      const Schedule smaller = Following(schedule, *advice, costs);
      ASSERT_OK(Verify(smaller));
      ASSERT_LT(Must(Simulate(smaller, costs)).peak_memory[0],
                analysis.timeline.peak_memory[0]);
      ++on_memory;
    }
  }
  EXPECT_GT(on_step, 0);
  EXPECT_GT(on_memory, 0);
}

TEST(AdviceTest, FindsAHarmfulMoveAgain) {
  int harmful = 0, advised = 0, undone = 0;
  for (const char* name : {"1f1b", "zb-h1", "interleaved", "zb-v"}) {
    const Schedule good = Must(LoadSchedule(std::string(name) + ":p=4,m=12"));
    const double step = Must(Simulate(good)).step;
    for (int seed = 0; seed < test::Seeds(300); ++seed) {
      std::mt19937 random(seed);
      const Schedule edited = test::MoveOne(good, random);
      const absl::StatusOr<Analysis> analysis = Analyze(edited);
      if (!analysis.ok() || analysis->timeline.step <= step) continue;
      const std::optional<Advice> advice = AdviseOnStep(edited, *analysis, {});
      ++harmful;
      advised += advice.has_value();
      undone += advice && advice->figures.step <= step;
    }
  }
  std::cout << harmful << " harmful, " << advised << " advised, " << undone
            << " undone\n";
  EXPECT_GE(undone, 0.9 * harmful);
  EXPECT_GT(harmful, 0);
}

}  // namespace
}  // namespace pipeloom
