#include "pipeloom/lowering/repair.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <optional>
#include <random>
#include <regex>
#include <string>
#include <vector>

#include "ir/src/formats/action_text.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/verifier.h"
#include "tests/support/edits.h"
#include "tests/support/environment.h"
#include "tests/support/mutants.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Must;

std::optional<DiagnosticCode> FirstFault(const Schedule& schedule,
                                         Queues queues = Queues::kRank) {
  const Faults faults = FindFaults(schedule, {queues, 1, /*advise=*/false});
  if (faults.errors.empty()) return std::nullopt;
  return faults.errors.kept().front().code;
}

// Does what the words of the first fault's remedy say.
void FollowFirstHint(Schedule& schedule, Queues queues = Queues::kRank) {
  static const std::regex kWords(
      R"(^move (\S+)(?: \(no. (\d+)\))? (before|after) (\S+)(?: \(no. (\d+)\))? on rank (\d+))");
  const std::string remedy =
      FindFaults(schedule, {queues}).errors.kept().front().remedy;
  std::smatch words;
  ASSERT_TRUE(std::regex_search(remedy, words, kWords)) << remedy;
  const auto number = [&](int group) {
    return std::stoi("0" + words.str(group));
  };
  test::Apply({Must(ParseAction(words.str(1))),
               {number(6), 0},
               words[3] == "before",
               Must(ParseAction(words.str(4))),
               number(2),
               number(5)},
              schedule);
}

// Checks that the result is valid, and that the moves listed lead to it.
Repaired RepairAndCheck(Schedule broken, Queues queues = Queues::kRank) {
  Repaired repaired = Must(Repair(broken, {}, queues));
  EXPECT_EQ(FirstFault(repaired.schedule, queues), std::nullopt);
  for (const Move& move : repaired.moves) test::Apply(move, broken);
  EXPECT_TRUE(broken == repaired.schedule);
  return repaired;
}

TEST(RepairTest, OneMoveMendsADeadlockThatOneMoveMade) {
  int deadlocks = 0, others = 0, as_fast = 0;
  for (int seed = 0; deadlocks < test::Seeds(150); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule good = test::SomeSchedule(random);
    const Queues queues =
        seed % 4 == 0 ? kAllQueues[random() % 4] : Queues::kRank;
    // Other faults of order are more common, so one seed in four keeps them.
    Schedule broken = test::MoveOne(good, random);
    for (int tries = 0; tries < 30 && seed % 4 != 1 &&
                        FirstFault(broken, queues) != DiagnosticCode::kDeadlock;
         ++tries)
      broken = test::MoveOne(good, random);
    const std::optional<DiagnosticCode> fault = FirstFault(broken, queues);
    if (!fault) continue;
    ++(fault == DiagnosticCode::kDeadlock ? deadlocks : others);
    const Repaired repaired = RepairAndCheck(broken, queues);
    ASSERT_EQ(repaired.moves.size(), 1);
    as_fast += Must(Simulate(repaired.schedule, {}, queues)).step <=
               Must(Simulate(good, {}, queues)).step;
    FollowFirstHint(broken, queues);
    ASSERT_EQ(FirstFault(broken, queues), std::nullopt);
  }
  std::cout << deadlocks << " deadlocks and " << others << " other faults; "
            << as_fast << " are then as fast as before\n";
  EXPECT_GE(as_fast, 0.95 * (deadlocks + others));
}

TEST(RepairTest, ThreeWrongMovesAlwaysEndValid) {
  std::map<size_t, int> taken;
  for (int seed = 0; seed < test::Seeds(40); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Schedule broken = test::SomeSchedule(random);
    const Schedule good = broken;
    for (int made = 0, tries = 0; made < 3 && tries < 100; ++tries) {
      // Each of them would break the schedule alone.
      std::mt19937 again = random;
      if (!FirstFault(test::MoveOne(good, random))) continue;
      broken = test::MoveOne(broken, again);
      ++made;
    }
    const size_t moves = RepairAndCheck(broken).moves.size();
    ++taken[moves];
    for (size_t hint = 0; hint < 2 * moves && FirstFault(broken); ++hint)
      ASSERT_NO_FATAL_FAILURE(FollowFirstHint(broken));
    ASSERT_EQ(FirstFault(broken), std::nullopt);
  }
  for (const auto& [moves, count] : taken)
    std::cout << count << " took " << moves << "\n";
  EXPECT_LE(taken.rbegin()->first, 4);
}

TEST(RepairTest, ShuffledRowsEndValid) {
  for (int seed = 0; seed < test::Seeds(3); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Schedule broken = test::SomeSchedule(random);
    for (std::vector<Action>& row : broken.rows)
      std::ranges::shuffle(row, random);
    RepairAndCheck(broken);
  }
}

TEST(RepairTest, EveryOrderOfAStagesShardingActionsIsMended) {
  for (std::string kinds : {"FFRRUU", "FFRUU", "FFFRRRUUU"}) {
    do {
      std::string text;
      int microbatch = 0;
      for (const char kind : kinds) {
        text += kind == 'F'   ? "0F" + std::to_string(microbatch++) + ","
                : kind == 'U' ? "0UNSHARD,"
                              : "0RESHARD,";
      }
      SCOPED_TRACE(text);
      RepairAndCheck(Must(ParseSchedule(text)));
    } while (std::ranges::next_permutation(kinds).found);
  }
}

TEST(RepairTest, AMissingActionIsSentWhereItWorks) {
  static const std::regex kWords(
      R"(^add (\S+) to rank (\d+)'s row, (?:at the start|after (\S+))$)");
  int followed = 0;
  for (int seed = 0; seed < test::Seeds(200); ++seed) {
    std::mt19937 random(seed);
    Schedule schedule = test::RandomSchedule(random, {.sharding = false});
    std::vector<Action>& row = schedule.rows[random() % schedule.rows.size()];
    row.erase(row.begin() + static_cast<int>(random() % row.size()));
    const Faults faults = FindFaults(schedule);
    std::smatch words;
    if (faults.errors.kept().size() != 1 ||
        !std::regex_search(faults.errors.kept()[0].remedy, words, kWords))
      continue;
    row.insert(words[3].matched
                   ? std::ranges::find(row, Must(ParseAction(words.str(3)))) + 1
                   : row.begin(),
               Must(ParseAction(words.str(1))));
    ASSERT_OK(Verify(schedule)) << seed;
    ++followed;
  }
  EXPECT_GT(followed, test::Seeds(200) / 2);
}

TEST(RepairTest, NamesWhatNoMoveCanMend) {
  const auto repair = [](const char* text) {
    return Repair(Must(ParseSchedule(text)));
  };
  EXPECT_THAT(repair("0F0,0I0"), FailsWith("0W0 is missing"));
  EXPECT_THAT(repair("0F0,0F0,0B0"), FailsWith("no move can mend it"));
  EXPECT_THAT(repair("(0F0;0B0)OVERLAP_F_B"),
              FailsWith("needs its own result"));
  EXPECT_THAT(
      repair("0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F1,(1F0;1B1)OVERLAP_F_B,1B0"),
      FailsWith("need each other's results"));
  EXPECT_THAT(repair("0F0,0B0,0RESHARD"), FailsWith("0 UNSHARD and 1 RESHARD"));
  EXPECT_THAT(repair("0F0,0REDUCE_GRAD"), FailsWith("a REDUCE_GRAD too many"));
  EXPECT_TRUE(Must(repair("0F0,0B0")).moves.empty());
}

TEST(RepairTest, AnyMutantIsMendedOrRefused) {
  for (int seed = 0; seed < test::Seeds(400); ++seed) {
    const absl::StatusOr<Repaired> repaired = Repair(test::Mutant(seed));
    ASSERT_TRUE(repaired.ok() ? !FirstFault(repaired->schedule)
                              : absl::IsFailedPrecondition(repaired.status()))
        << seed << ": " << repaired.status();
  }
}

}  // namespace
}  // namespace pipeloom
