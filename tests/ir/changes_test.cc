#include "pipeloom/ir/changes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/lowering/place_messages.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::Must;

std::string Summary(const std::vector<Change>& changes) {
  std::string text;
  for (const Change& change : changes) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", ToString(change.kind), " ",
                    ToString(change.action));
  }
  return text;
}

TEST(FindChangesTest, NamesEachKindOfChange) {
  struct Case {
    const char *before, *after, *changes;
  };
  constexpr Case kCases[] = {
      {"0F0,0B0", "0F0,,,0B0", ""},
      {"0F0,0F1,0F2,0B0", "0F1,0F2,0B0,0F0", "moved 0F0"},
      {"0F0,0B0,0F1", "0F0,0I0,0F1,0W0", "split 0B0"},
      {"0F0,0I0,0F1,0W0", "0F0,0B0,0F1", "fused 0B0"},
      {"0F0,0B0", "0F0,0B0,0F1", "added 0F1"},
      {"0UNSHARD,0F0", "0F0", "removed 0UNSHARD"},
      {"0F0,0F1,0B0", "0F0,(0F1;0B0)OVERLAP_F_B",
       "paired (0F1;0B0)OVERLAP_F_B"},
      {"0F0,0B0,0F1", "0F0,(0F1;0B0)OVERLAP_F_B",
       "paired (0F1;0B0)OVERLAP_F_B"},
      {"(0F1;0B0)OVERLAP_F_B", "0B0,0F1", "unpaired (0F1;0B0)OVERLAP_F_B"},
      {"(0F1;0B0)OVERLAP_F_B", "(0F1;0I0)OVERLAP_F_B,0W0", "split 0B0"},
      {"0UNSHARD,0F0,0RESHARD,0UNSHARD,0F1,0RESHARD,0UNSHARD,0F2,0RESHARD",
       "0UNSHARD,0F0,0F1,0RESHARD,0UNSHARD,0F2,0RESHARD",
       "removed 0RESHARD, removed 0UNSHARD"},
      // Stages that change ranks take their actions along.
      {"0F0,0F1\n1F0,1F1", "1F0,1F1\n0F0,0F1", ""},
  };
  for (const Case& c : kCases) {
    SCOPED_TRACE(absl::StrCat(c.before, " -> ", c.after));
    EXPECT_EQ(Summary(FindChanges(Must(ParseSchedule(c.before)),
                                  Must(ParseSchedule(c.after)))),
              c.changes);
  }
}

std::vector<Schedule> Samples() {
  std::vector<Schedule> samples;
  for (const char* source :
       {"1f1b:p=3,m=5", "zb-v:p=2,m=4", "dualpipe-v:p=2,m=6"}) {
    samples.push_back(Must(LoadSchedule(source)));
    samples.push_back(Must(PlaceMessages(samples.back())));
  }
  return samples;
}

TEST(FindChangesTest, MovingOneActionIsOneMove) {
  const std::vector<Schedule> samples = Samples();
  for (int seed = 0; seed < test::Seeds(600); ++seed) {
    std::mt19937 random(seed);
    const Schedule& before = samples[seed % samples.size()];
    Schedule after = before;
    std::vector<Action>& row = after.rows[random() % after.rows.size()];
    const int from = random() % row.size(), to = random() % row.size();
    const Action action = row[from];
    row.erase(row.begin() + from);
    row.insert(row.begin() + to, action);

    const std::vector<Change> changes = FindChanges(before, after);
    ASSERT_EQ(changes.size(), from == to ? 0 : 1) << "seed " << seed;
    if (from == to) continue;
    EXPECT_EQ(changes[0].kind, ChangeKind::kMoved);
    EXPECT_EQ(before.at(changes[0].before), after.at(changes[0].after));
    // Of two neighbours that swap, either may be said to have moved.
    if (std::abs(from - to) > 1) {
      EXPECT_EQ(changes[0].action, action) << "seed " << seed;
    }
  }
}

// The textbook table, as a reference.
int LongestCommon(const std::vector<Action>& a, const std::vector<Action>& b) {
  std::vector table(a.size() + 1, std::vector<int>(b.size() + 1));
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      table[i + 1][j + 1] = a[i] == b[j]
                                ? table[i][j] + 1
                                : std::max(table[i][j + 1], table[i + 1][j]);
    }
  }
  return table.back().back();
}

TEST(FindChangesTest, ListsTheFewestMoves) {
  const std::vector<Schedule> samples = Samples();
  for (int seed = 0; seed < test::Seeds(120); ++seed) {
    std::mt19937 random(seed);
    const Schedule& before = samples[seed % samples.size()];
    Schedule after = before;
    size_t moves = 0;
    for (int rank = 0; rank < after.num_ranks(); ++rank) {
      std::vector<Action>& row = after.rows[rank];
      std::shuffle(row.begin() + random() % row.size(), row.end(), random);
      moves += row.size() - LongestCommon(before.rows[rank], row);
    }
    EXPECT_EQ(FindChanges(before, after).size(), moves) << "seed " << seed;
  }
}

TEST(FindChangesTest, MissesNoDifference) {
  // So few actions that rows repeat them, as invalid schedules may.
  const Action actions[] = {Action::F(0, 0),
                            Action::F(0, 1),
                            Action::B(0, 0),
                            Action::I(0, 0),
                            Action::W(0, 0),
                            Action::Overlap(Action::F(0, 1), Action::B(0, 0)),
                            Action::Overlap(Action::F(0, 1), Action::I(0, 0)),
                            Action::Overlap(Action::F(0, 0), Action::B(0, 0))};
  for (int seed = 0; seed < test::Seeds(5000); ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&] { return actions[random() % std::size(actions)]; };
    Schedule before{.num_microbatches = 2, .placement = {0}};
    before.rows.resize(2);
    for (int i = 0; i < 5; ++i) before.rows[random() % 2].push_back(pick());
    Schedule after = before;
    for (int edits = 1 + seed % 3; edits > 0; --edits) {
      std::vector<Action>& row = after.rows[random() % 2];
      if (!row.empty() && random() % 2 == 0)
        row.erase(row.begin() + random() % row.size());
      if (random() % 2 == 0)
        row.insert(row.begin() + random() % (row.size() + 1), pick());
    }
    ASSERT_EQ(FindChanges(before, after).empty(), before == after)
        << "seed " << seed;
  }
}

}  // namespace
}  // namespace pipeloom
