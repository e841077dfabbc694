// The verifier against an independent interpreter. PIPELOOM_SEEDS=100000 runs
// the full count.

#include "tests/support/mutants.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/verifier.h"
#include "tests/ir/interpreter.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

std::string Show(const Schedule& schedule) {
  std::string text;
  for (const std::vector<Action>& row : schedule.rows) {
    for (const Action& action : row) text += ToString(action) + ",";
    text += "\n";
  }
  return text;
}

// A fault in one row outranks a mismatch, and a mismatch a deadlock.
Outcome OutcomeOf(const Faults& faults) {
  Outcome outcome = Outcome::kFinishes;
  for (const Diagnostic& error : faults.errors.kept()) {
    const Outcome one =
        error.code == DiagnosticCode::kDeadlock          ? Outcome::kHangs
        : error.code == DiagnosticCode::kMessageMismatch ? Outcome::kMismatch
                                                         : Outcome::kBroken;
    if (outcome == Outcome::kFinishes || one < outcome) outcome = one;
  }
  return outcome;
}

// Each step of a cycle goes back along a row, to a message's other end, or to
// compute on another rank.
void ExpectTrueCycle(const Schedule& schedule,
                     const std::vector<ActionRef>& cycle) {
  ASSERT_GE(cycle.size(), 2);
  for (int i = 0; i < cycle.size(); ++i) {
    const ActionRef from = cycle[i], to = cycle[(i + 1) % cycle.size()];
    const Action &a = schedule.at(from), &b = schedule.at(to);
    if (from.rank == to.rank) {
      EXPECT_LT(to.index, from.index);
    } else if (IsMessage(a.kind)) {
      EXPECT_EQ(a.message(), b.message());
    } else {
      bool feeds = false;
      const StageGraph graph(schedule);
      graph.ForEachInput(a, [&](const Message& input) {
        graph.ForEachOutput(
            b, [&](const Message& output) { feeds |= input == output; });
      });
      EXPECT_TRUE(feeds) << a << " does not wait for " << b;
    }
  }
}

TEST(MutantsTest, RandomSchedulesAreValidAndSurviveEveryFormat) {
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const Schedule schedule = RandomSchedule(random);
    SCOPED_TRACE(Show(schedule));
    ASSERT_OK(Verify(schedule));
    for (ScheduleFormat format : {ScheduleFormat::kCsv, ScheduleFormat::kJson,
                                  ScheduleFormat::kProto}) {
      const auto bytes = SerializeSchedule(schedule, format);
      if (format == ScheduleFormat::kCsv && !schedule.skips.empty()) {
        EXPECT_THAT(bytes, FailsWith("skip connections"));
      } else {
        ASSERT_TRUE(Must(ParseSchedule(Must(bytes))) == schedule);
      }
    }
  }
}

TEST(MutantsTest, VerdictsEqualTheInterpreters) {
  const int seeds = Seeds(2000);
  std::map<Queues, std::map<Outcome, int>> counts;
  for (int seed = 0; seed < seeds; ++seed) {
    const Schedule mutant = Mutant(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + Show(mutant));
    std::optional<Queues> strictest, claimed;
    for (Queues queues : kAllQueues) {
      const Faults faults = FindFaults(mutant, {queues, 1000});
      const Outcome expected = Interpreter(mutant, queues).Run();
      ASSERT_EQ(OutcomeOf(faults), expected)
          << ToString(queues) << ": " << Verify(mutant, queues);
      ++counts[queues][expected];
      if (!strictest && expected == Outcome::kFinishes) strictest = queues;
      if (queues == Queues::kRank)
        claimed = faults.errors.empty() ? queues : faults.safe_under;
      for (const Diagnostic& error : faults.errors.kept()) {
        EXPECT_NE(error.remedy, "") << error.message;
        if (error.code == DiagnosticCode::kDeadlock)
          ExpectTrueCycle(mutant, error.cycle);
      }
    }
    ASSERT_EQ(claimed, strictest);
    if (strictest) {
      ASSERT_OK(Simulate(mutant));
    }
  }
  for (auto& [queues, count] : counts) {
    std::cout << ToString(queues) << ": " << count[Outcome::kFinishes]
              << " valid, " << count[Outcome::kBroken] << " broken, "
              << count[Outcome::kMismatch] << " mismatched, "
              << count[Outcome::kHangs] << " deadlocked\n";
    // Agreement means little unless every outcome is common.
    EXPECT_EQ(count[Outcome::kMismatch] > seeds / 200, queues != Queues::kNone);
    for (Outcome outcome :
         {Outcome::kFinishes, Outcome::kBroken, Outcome::kHangs}) {
      EXPECT_GT(count[outcome], seeds / 200);
    }
  }
}

// No field of a Schedule is trusted.
TEST(MutantsTest, WildNumbersAreRefusedWithoutHarm) {
  constexpr int kWild[] = {-2147483647 - 1, -2, -1, 7, 99, 70000, 2147483647};
  for (int seed = 0; seed < Seeds(2000); ++seed) {
    std::mt19937 random(seed);
    const Schedule original = RandomSchedule(random);
    Schedule schedule = original;
    std::vector<Action>& row = schedule.rows[random() % schedule.rows.size()];
    Action& action = row[random() % row.size()];
    const int wild = kWild[random() % std::size(kWild)];
    int* const fields[] = {&action.stage,
                           &action.microbatch,
                           &action.other_stage,
                           &action.other_microbatch,
                           &schedule.num_microbatches,
                           &schedule.placement.back()};
    if (const size_t field = random() % 9; field < std::size(fields)) {
      *fields[field] = wild;
    } else if (field == 6) {
      action.kind = static_cast<ActionKind>(12 + random() % 244);
    } else if (field == 7) {
      action.other_kind = static_cast<ActionKind>(4 + random() % 252);
    } else {
      schedule.skips.push_back({wild, kWild[random() % std::size(kWild)]});
    }
    ASSERT_EQ(Verify(schedule).ok(), schedule == original) << "seed " << seed;
    Simulate(schedule).IgnoreError();
  }
}

}  // namespace
}  // namespace pipeloom::test
