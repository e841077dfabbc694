#include "pipeloom/schedules/registry.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <random>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/pattern.h"
#include "pipeloom/schedules/row_builder.h"
#include "pipeloom/schedules/tune.h"
#include "schedules/src/patterns/expression.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::FailsWith;
using test::Must;

Generator OneAtATime() {
  return {.name = "one-at-a-time", .generate = [](const ScheduleSize& size) {
            return BuildSchedule(size, Placement::kLoop,
                                 [&](int, RowBuilder& row) {
                                   for (int i = 0; i < size.microbatches; ++i) {
                                     row.Forward();
                                     row.Backward();
                                   }
                                 });
          }};
}

TEST(LoadScheduleTest, TakesPyTorchsNamesInAnyCase) {
  constexpr std::pair<const char*, const char*> kCases[] = {
      {"GPipe:p=2,m=4", "gpipe:p=2,m=4"},
      {"1F1B:m=4,p=2,v=1", "1f1b:p=2,m=4"},
      {"interleaved1f1b:p=2,m=4", "interleaved:p=2,m=4,v=2"},
      {"LOOPEDBFS:p=2, m=4, v=3", "looped-bfs:p=2,m=4,v=3"},
      {"InterleavedZeroBubble:p=2,m=4", "interleaved-zb:p=2,m=4,v=2"},
      {"ZBVZeroBubble:p=2,m=4,v=2", "zb-v:p=2,m=4"},
      {"DualPipeV:p=2,m=4", "dualpipe-v:p=2,m=4"}};
  for (const auto& [source, name] : kCases) {
    const Schedule schedule = Must(LoadSchedule(source));
    EXPECT_EQ(schedule.name, name);
    EXPECT_EQ(Must(LoadSchedule(name)), schedule);
  }
}

TEST(LoadScheduleTest, NamesTheCauseOfBadInput) {
  constexpr std::pair<const char*, const char*> kCases[] = {
      {"2f2b:p=2,m=2", "unknown schedule \"2f2b\"; the names are gpipe, 1f1b"},
      {"1f1b", "needs both p and m, as in 1f1b:p=4,m=8"},
      {"1f1b:p=2", "needs both p and m"},
      {"mine.loom", "as in mine.loom:p=4,m=8"},
      {"absent.loom:p=2,m=2", "absent.loom"},
      {"1f1b:p=0,m=2", "\"p=0\": the value must be at least 1"},
      {"1f1b:p=2,m=2,v=0", "\"v=0\": the value must be at least 1"},
      {"1f1b:p=2,m=-1", "must be at least 1"},
      {"1f1b:p=2.5,m=2", "not a whole number"},
      {"1f1b:p=2,m=99999999999", "too large"},
      {"1f1b:p=2,m=2,p=3", "given twice"},
      {"1f1b:p=2,n=2", "\"n=2\": expected p=RANKS"},
      {"1f1b:p=2,m=2,v=2", "1f1b takes v=1 stages per rank, not v=2"},
      {"zb-v:p=2,m=2,v=3", "zb-v takes v=2"},
      {"gpipe:p=2000000000,m=1", "2000000000 ranks"},
      {"gpipe:p=4000,m=2000000000", "8000000000000 forwards"},
      {"interleaved:p=4000,m=1,v=2000000000", "8000000000000 stages"}};
  for (const auto& [source, error] : kCases) {
    EXPECT_THAT(LoadSchedule(source), FailsWith(error)) << source;
  }
}

TEST(LoadScheduleTest, TellsFilesFromNames) {
  for (const char* source :
       {"-", "a.csv", "absent", "12:30.csv", "a:b/c", "runs/a:p=2,m=2"}) {
    EXPECT_TRUE(IsScheduleFile(source)) << source;
  }
  for (const char* source :
       {"1f1b", "1f1b:p=2,m=2", "odd:p=2", "a/b.loom", "a/b.loom:p=2,m=2"}) {
    EXPECT_FALSE(IsScheduleFile(source)) << source;
  }
}

TEST(RegistryTest, HoldsGeneratorsPatternsAndFixedSchedulesAlike) {
  Registry registry;
  const Schedule fixed = Must(LoadSchedule("zb-h2:p=2,m=3"));
  ASSERT_OK(registry.Add(OneAtATime()));
  ASSERT_OK(registry.Add(Must(ParsePattern("period = 1\nF = s", "stream"))));
  ASSERT_OK(registry.Add(FixedGenerator("frozen", fixed)));
  EXPECT_EQ(
      Must(Simulate(Must(LoadSchedule("one-at-a-time:p=2,m=3", registry))))
          .step,
      18);
  EXPECT_EQ(Must(LoadSchedule("Stream:p=2,m=3", registry)),
            Must(LoadSchedule("inference:p=2,m=3")));
  EXPECT_EQ(Must(LoadSchedule("frozen:p=2,m=3", registry)), fixed);
  EXPECT_THAT(LoadSchedule("frozen:p=2,m=4", registry),
              FailsWith("takes only p=2,m=3"));
  EXPECT_THAT(LoadSchedule("frozen:p=2,m=3"), FailsWith("unknown schedule"));

  const TuneResult tuned =
      Must(Tune({2, 3}, {}, {.iterations = 0, .registry = &registry}));
  const auto named = [](const char* name) {
    return testing::Contains(testing::Field(&TuneResult::Named::name, name));
  };
  EXPECT_THAT(tuned.named, named("frozen:p=2,m=3"));
  EXPECT_THAT(tuned.named, testing::Not(named("stream:p=2,m=3")));
}

TEST(RegistryTest, RefusesNamesThatAreTakenOrCouldNotBeTyped) {
  Registry registry;
  Generator generator = OneAtATime();
  for (const char* name : {"GPIPE", "dualpipev", "auto"}) {
    generator.aliases = {name};
    EXPECT_TRUE(absl::IsAlreadyExists(registry.Add(generator))) << name;
  }
  generator.aliases = {"a:b"};
  EXPECT_THAT(registry.Add(generator), FailsWith("cannot name a schedule"));
  EXPECT_THAT(registry.Add({.name = "empty"}), FailsWith("needs a function"));
  EXPECT_EQ(registry.List().size(), 12);
}

TEST(RegistryTest, SelectsTheFastestThatFitsUnlessASelectorSaysOtherwise) {
  Registry registry;
  const auto select = [&](ScheduleSize size, double max_memory) {
    return Must(registry.Select({.size = size, .max_memory = max_memory})).name;
  };
  EXPECT_EQ(select({8, 24, 1}, 8), "zb-h1:p=8,m=24");
  EXPECT_EQ(select({8, 24, 2}, 10), "v-half:p=8,m=24");
  EXPECT_EQ(select({8, 24, 2}, 8), "v-min:p=8,m=24");
  EXPECT_THAT(registry.Select({.size = {4, 8}, .max_memory = 3}),
              FailsWith("the smallest needs 4"));

  registry.AddSelector(
      [](const ScheduleRequest& request) -> std::optional<std::string> {
        if (request.size.microbatches < 4) return "gpipe";
        return std::nullopt;
      });
  EXPECT_EQ(Must(LoadSchedule("auto:p=4,m=3", registry)).name, "gpipe:p=4,m=3");
  EXPECT_EQ(Must(LoadSchedule("auto:p=4,m=8", registry)).name, "zb-h1:p=4,m=8");
}

absl::StatusOr<Schedule> Expand(const std::string& text,
                                const ScheduleSize& size) {
  const absl::StatusOr<Generator> generator = ParsePattern(text, "x.loom");
  if (!generator.ok()) return generator.status();
  return Generate(*generator, size);
}

TEST(PatternTest, TheExamplesSimulateToTheNativeSchedules) {
  for (const std::string name : {"1f1b", "zb-v"}) {
    const std::string path =
        (test::SourceDir() / "examples" / (name + ".loom")).string();
    for (int p = 1; p <= 8; ++p) {
      for (int m = 1; m <= 3 * p; ++m) {
        const std::string size = absl::StrCat(":p=", p, ",m=", m);
        const Timeline described =
            Must(Simulate(Must(LoadSchedule(path + size))));
        const Timeline native = Must(Simulate(Must(LoadSchedule(name + size))));
        EXPECT_EQ(described.step, native.step) << name << size;
        EXPECT_EQ(std::ranges::max(described.peak_memory),
                  std::ranges::max(native.peak_memory))
            << name << size;
      }
    }
  }
}

TEST(PatternTest, PlacesWeightsAndTakesAnyStagesPerRank) {
  const std::string text =
      "v = any\r\nrequire = p == 1\r\nperiod = 3*v\r\nF = s\r\nI = 2*v - 1 - "
      "s\r\nW = auto";
  using A = Action;
  EXPECT_THAT(Must(Expand(text, {1, 1, 2})).rows[0],
              testing::ElementsAre(A::F(0, 0), A::F(1, 0), A::I(1, 0),
                                   A::I(0, 0), A::W(1, 0), A::W(0, 0)));
  EXPECT_THAT(Expand(text, {2, 1}),
              FailsWith("x.loom:2:11: the pattern requires p == 1"));
}

TEST(PatternTest, NamesThePlaceOfEachFault) {
  constexpr std::pair<const char*, const char*> kCases[] = {
      {"", "x.loom:1:1: the pattern has no line \"period = ...\""},
      {"period 3", "x.loom:1:1: expected KEY = VALUE"},
      {"# note\n  peroid = 3", "x.loom:2:3: unknown key"},
      {"period = 3\nperiod = 4", "x.loom:2:1: period is set twice"},
      {"let p = 3", "x.loom:1:5: let needs a name that is not in use"},
      {"v = 0", "x.loom:1:5: v must be a positive number"},
      {"fill = 1", "x.loom:1:8: fill must be true or false"},
      {"period = m",
       "x.loom:1:10: unknown name \"m\"; this line may use p, s, v"},
      {"period = 3p", "x.loom:1:10: expected a whole number"},
      {"period = 1.5", "x.loom:1:11: expected an operator"},
      {"period = (3", "x.loom:1:12: expected ')'"},
      {"period = 3\nF = s\nI = 9", "x.loom:3:5: I needs a W"},
      {"period = 3\nF = s\nB = 9\nW = 9", "x.loom:3:5: B stands for I and W"},
      {"period = 3\nF = s\nB = 9\nfill = true", "x.loom:4:8: fill needs"},
      {"period = 3\nF = 6 / (1 - s)",
       "x.loom:2:7: division by zero for stage 1 (with p=2, v=1)"},
      {"period = 3\nF = 65536 * 65536", "x.loom:2:11: the result is too large"},
      {"period = 3\nF = s - 1",
       "x.loom:2:5: F of stage 0 starts at the negative time -1"},
      {"period = 0\nF = s", "x.loom:1:10: the period is 0"},
      {"period = 3 + s\nF = s", "the period is 4 for stage 1"},
      {"period = 3\nrank = 2*s\nF = s", "x.loom:2:8: stage 1 is on rank 2"},
      {"period = 3\nrank = 0\nF = s", "rank 0 gets 2 stages"},
      {"period = 3\nF = 0",
       "x.loom:2:5: 1F0 starts at 0, but needs 0F0, which ends at 1"},
      {"period = 3\nF = s\nB = 3 - s",
       "0B0 starts at 3, but needs 1B0, which ends at 4"},
      {"period = 3\nF = s\nB = 5 - 3*s",
       "x.loom:3:5: 0B0 collides with 0F2 on rank 0 at time 6"},
      {"period = 2\nF = s\nI = 3 - s\nW = auto",
       "x.loom:4:5: a period has no slot free for W"}};
  for (const auto& [text, error] : kCases) {
    EXPECT_THAT(Expand(text, {2, 4}), FailsWith(error)) << text;
  }
  for (const char nest : {'(', '-'}) {
    EXPECT_THAT(Expand("period = " + std::string(900, nest), {2, 4}),
                FailsWith("nested too deeply"));
  }
}

TEST(PatternTest, WhateverExpandsIsValid) {
  int expanded = 0;
  for (int seed = 0; seed < test::Seeds(2000); ++seed) {
    std::mt19937 random(seed);
    const auto number = [&](int most) {
      return 1 + static_cast<int>(random() % most);
    };
    const std::string text = absl::StrCat(
        "v = any\nrank = s / p % 2 && ", number(2) - 1,
        " ? p - 1 - s % p : s % p", "\nperiod = 3*v + ", number(4) - 2,
        "\nlet n = p*v\nlet a = ", number(3), "\nF = a*s", "\nI = a*(n - 1) + ",
        number(4) - 1, " + ", number(3), "*(n - 1 - s)",
        number(2) == 1 ? "\nW = auto"
                       : absl::StrCat("\nW = I + ", number(4) - 1),
        number(2) == 1 ? "\nfill = true" : "");
    const absl::StatusOr<Schedule> schedule =
        Expand(text, {number(4), number(9), number(2)});
    if (!schedule.ok()) continue;
    ++expanded;
    ASSERT_OK(Verify(*schedule)) << schedule->name << "\n" << text;
  }
  EXPECT_GT(expanded, 0);
}

TEST(ExpressionTest, FollowsCButRoundsDown) {
  constexpr std::pair<const char*, int> kCases[] = {
      {"1 + 2*3 - 4", 3},
      {"10 - 3 - 2", 5},
      {"-7 / 2", -4},
      {"-7 % 3", 2},
      {"7 % -3", -2},
      {"2 * -(p - 1)", -6},
      {"min(p, 3) + max(p, 9)", 12},
      {"1 < 2 == 1", 1},
      {"!p || p >= 4 && p != 5", 1},
      {"0 ? 1 : p <= 3 ? 2 : 3", 3},
      {"p ? 5 : 1 / 0", 5},
      {"0 && 1 / 0", 0}};
  for (const auto& [text, value] : kCases) {
    EXPECT_EQ(Must(Expression{text}.Evaluate({{"p", 4}})), value) << text;
  }
}

}  // namespace
}  // namespace pipeloom
