#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom {
namespace {

using test::Must;

Timeline Simulated(const std::string& name, const ScheduleSize& size,
                   const Costs& costs = {}) {
  return Must(Simulate(Must(Registry::Global().Generate(name, size)), costs));
}

double Peak(const Timeline& timeline) {
  return std::ranges::max(timeline.peak_memory);
}

// Calls `check` on a few pipelines that are long enough to fill.
template <typename Check>
void ForFullPipelines(Check check) {
  for (int p = 1; p <= 9; ++p) {
    for (int m : {2 * p, 3 * p, 5 * p}) {
      SCOPED_TRACE(absl::StrFormat("p=%d,m=%d", p, m));
      check(p, m);
    }
  }
}

// Unequal, so that a formula cannot pass by confusing them.
constexpr double kF = 7, kI = 6, kW = 4, kAll = kF + kI + kW;
constexpr double kHeldForW = 0.25;
const Costs kUnequal = {.forward = kF,
                        .backward_input = kI,
                        .backward_weight = kW,
                        .memory_input = kHeldForW - 1,
                        .memory_weight = -kHeldForW};

TEST(GeneratorsTest, EveryNameLowersToACheckedPlan) {
  // Any $PIPELOOM_SEEDS above 1 asks for the full sweep.
  const bool full = test::Seeds(1) > 1;
  for (const Generator* generator : Registry::Global().List()) {
    for (int v = 1; v <= 3; ++v) {
      if (!generator->stages_per_rank.Allows(v)) continue;
      for (int p = 1; p <= 16; ++p) {
        for (int m = 1; m <= 64; ++m) {
          const bool small = p <= 8 && m <= (2 * p) + 1;
          if (!full && !small && ((7 * p) + m + v) % 61 != 0) continue;
          const Schedule schedule = Must(Generate(*generator, {p, m, v}));
          ASSERT_EQ(schedule.num_ranks(), p);
          ASSERT_EQ(schedule.num_stages(), p * v);
          ASSERT_EQ(schedule.num_microbatches, m);
          ASSERT_EQ(HasBackward(schedule), !generator->forward_only);
          ASSERT_FALSE(HasMessages(schedule));
          ASSERT_OK(Lower(schedule)) << schedule.name;
        }
      }
    }
  }
}

TEST(GeneratorsTest, OneForwardOneBackwardTakes33AtFourByEight) {
  EXPECT_EQ(Must(Simulate(Must(LoadSchedule("1f1b:p=4,m=8")))).step, 33);
}

TEST(ClosedFormTest, GPipeAndOneForwardOneBackward) {
  for (int p = 1; p <= 6; ++p) {
    for (int m = 1; m <= 13; ++m) {
      const Timeline gpipe = Simulated("gpipe", {p, m}, kUnequal);
      const Timeline steady = Simulated("1f1b", {p, m}, kUnequal);
      EXPECT_EQ(gpipe.step, (m + p - 1) * kAll);
      EXPECT_EQ(steady.step, (m + p - 1) * kAll);
      EXPECT_EQ(Peak(gpipe), m);
      for (int rank = 0; rank < p; ++rank) {
        EXPECT_EQ(steady.peak_memory[rank], std::min(m, p - rank));
      }
    }
  }
}

TEST(ClosedFormTest, LoopingSchedules) {
  ForFullPipelines([](int p, int m) {
    for (int v = 1; v <= 3; ++v) {
      const Timeline depth = Simulated("interleaved", {p, m, v}, kUnequal);
      const Timeline breadth = Simulated("looped-bfs", {p, m, v}, kUnequal);
      const Timeline split = Simulated("interleaved-zb", {p, m, v}, kUnequal);
      EXPECT_EQ(depth.step, ((v * m) + p - 1) * kAll);
      EXPECT_EQ(Peak(depth), (v * p) + p - 1);
      EXPECT_EQ(breadth.step, ((v * m) + p - 1) * kAll);
      EXPECT_EQ(Peak(breadth), v * m);
      EXPECT_EQ(split.step, (v * m * kAll) + ((p - 1) * (kF + kI - kW)));
      EXPECT_EQ(Peak(split), v * p);
      EXPECT_EQ(Simulated("inference", {p, m, v}, kUnequal).step,
                ((v * m) + p - 1) * kF);
    }
  });
}

TEST(ClosedFormTest, InterleavingLosesNothingWhenRanksDoNotDivideMicrobatches) {
  for (int p = 2; p <= 6; ++p) {
    for (int m = p; m <= 4 * p; ++m) {
      SCOPED_TRACE(absl::StrFormat("p=%d,m=%d", p, m));
      EXPECT_EQ(Simulated("interleaved", {p, m, 3}).step,
                3 * ((3 * m) + p - 1));
      EXPECT_EQ(Simulated("interleaved-zb", {p, m, 3}).step, (9 * m) + p - 1);
    }
  }
}

// Table 2 of "Zero Bubble Pipeline Parallelism".
TEST(GeneratorsTest, EveryGroupIsValid) {
  for (int p = 1; p <= 7; ++p) {
    for (int m = 1; m <= 2 * p + 2; ++m) {
      for (int g = 1; g <= m; ++g) {
        for (const char* name : {"interleaved", "interleaved-zb"}) {
          const Schedule schedule = Must(
              Registry::Global().Generate(name, {p, m, 1 + (m + g) % 3, g}));
          EXPECT_OK(Verify(schedule)) << schedule.name;
        }
      }
    }
  }
}

TEST(ClosedFormTest, SmallerGroupsHoldLess) {
  for (int g = 4; g < 8; ++g) {
    for (const char* name : {"interleaved", "interleaved-zb"})
      EXPECT_EQ(Peak(Simulated(name, {8, 4 * g, 4, g})), 3 * g + 8) << name;
  }
  EXPECT_EQ(Must(LoadSchedule("interleaved:p=4,m=8,g=4")),
            Must(LoadSchedule("interleaved:p=4,m=8")));
  EXPECT_THAT(LoadSchedule("1f1b:p=4,m=8,g=4"), test::FailsWith("takes no g"));
  EXPECT_THAT(LoadSchedule("interleaved:p=4,m=8,g=9"),
              test::FailsWith("from 1 to m=8"));
}

TEST(GeneratorsTest, TheLastOfMegatronsGroupsMayBeSmaller) {
  EXPECT_EQ(Must(LoadSchedule("interleaved:p=2,m=5,g=3")).rows[1],
            Must(ParseSchedule("0F0\n1F0,1F1,1F2,3F0,3B0,3F1,3B1,3F2,3B2,1F3,"
                               "1B0,1F4,1B1,3F3,1B2,3F4,3B3,3B4,1B3,1B4"))
                .rows[1]);
}

TEST(ClosedFormTest, HandcraftedZeroBubble) {
  ForFullPipelines([](int p, int m) {
    const Timeline h1 = Simulated("zb-h1", {p, m}, kUnequal);
    const Timeline h2 = Simulated("zb-h2", {p, m}, kUnequal);
    EXPECT_EQ(h1.span, (m * kAll) + ((p - 1) * (kF + kI - kW)));
    EXPECT_EQ(h2.span, (m * kAll) + ((p - 1) * (kF + kI - (2 * kW))));
    EXPECT_EQ(Simulated("zb-h2", {p, m}).span, 3 * m);
    for (int rank = 0; rank < p; ++rank) {
      EXPECT_EQ(h1.peak_memory[rank], p - rank + (rank * kHeldForW));
      EXPECT_EQ(h2.peak_memory[rank],
                (2 * (p - rank)) - 1 + (2 * rank * kHeldForW));
    }
  });
}

TEST(ClosedFormTest, ZbVHasNoBubbleAtTheMemoryOfOneForwardOneBackward) {
  ForFullPipelines([](int p, int m) {
    const Timeline timeline = Simulated("zb-v", {p, m});
    EXPECT_EQ(timeline.span, 6 * m);
    EXPECT_EQ(timeline.step, (6 * m) + p - 1);
    EXPECT_EQ(Peak(timeline), 2 * p);
  });
}

// "Pipeline Parallelism with Controllable Memory": with room for k activations,
// a V takes at least 6m + 6p - 3k - 1.
TEST(ClosedFormTest, ControllableMemory) {
  const Costs held_until_w = {.memory_input = 0.0, .memory_weight = -1.0};
  ForFullPipelines([&](int p, int m) {
    for (const auto& [name, k] : {std::pair("v-half", 2 * ((p + 2) / 2)),
                                  std::pair("v-min", 2 * ((p + 4) / 3))}) {
      const Timeline timeline = Simulated(name, {p, m}, held_until_w);
      EXPECT_EQ(Peak(timeline), k) << name;
      const int bound = (6 * m) + std::max(0, (6 * p) - (3 * k) - 1);
      // Where k is rounded up the most, the block leaves some memory unused.
      const bool tight =
          name == std::string("v-half") ? p % 2 == 0 : p % 3 != 2;
      EXPECT_GE(timeline.span, bound) << name;
      EXPECT_LE(timeline.span, bound + (tight ? 0 : 4)) << name;
    }
  });
}

// DeepSeek gives the bubble as (p-1)(F&B + B - 3W), where B is I + W and the
// pair F&B here costs F + B. That is this formula when F and I are equal.
TEST(ClosedFormTest, DualPipeV) {
  ForFullPipelines([](int p, int m) {
    const Timeline timeline = Simulated("dualpipe-v", {p, m}, kUnequal);
    EXPECT_EQ(timeline.step, (2 * m * kAll) + ((p - 1) * ((2 * kF) + kI - kW)));
    EXPECT_EQ(Peak(timeline), (2 * p) + 1);
  });
  const Schedule schedule = Must(LoadSchedule("dualpipe-v:p=4,m=16"));
  for (const auto& row : schedule.rows) {
    EXPECT_GE(std::ranges::count(row, ActionKind::kOverlap, &Action::kind), 21);
  }
}

TEST(GeneratorsTest, NoneIsSlowerOrLargerThanPyTorchs) {
  const auto data = test::PyTorchSchedules();
  if (!data) GTEST_SKIP() << "the build has no PyTorch";
  int compared = 0;
  for (const auto& file : std::filesystem::directory_iterator(*data)) {
    const std::string name = file.path().filename().string();
    if (!name.ends_with("_compute.csv")) continue;
    const std::string source = absl::StrReplaceAll(
        name,
        {{"_p", ":p="}, {"_m", ",m="}, {"_v", ",v="}, {"_compute.csv", ""}});
    const Schedule ours = Must(LoadSchedule(source));
    const Schedule theirs = Must(LoadSchedule(file.path().string()));
    EXPECT_EQ(ours.placement, theirs.placement) << name;
    const Timeline our_time = Must(Simulate(ours));
    const Timeline their_time = Must(Simulate(theirs));
    EXPECT_LE(our_time.step, their_time.step) << name;
    EXPECT_LE(Peak(our_time), Peak(their_time)) << name;
    ++compared;
  }
  EXPECT_GT(compared, 0);
}

}  // namespace
}  // namespace pipeloom
