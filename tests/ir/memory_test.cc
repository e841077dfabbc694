// The model of memory and links, on cases small enough to work out by hand.

#include "pipeloom/ir/memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <utility>

#include "pipeloom/ir/analysis.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/layout.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/validate.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/edits.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

using ::testing::ElementsAre;

Timeline TimelineOf(const std::string& name, const Costs& costs) {
  return Must(Simulate(Must(LoadSchedule(name)), costs));
}

TEST(MemoryTest, WhatTheFirstReleaseTunedKeepsItsFigures) {
  const auto stored = SourceDir() / "tests/ir/stored";
  const Costs costs =
      Must(ReadCosts((stored / "stage_costs_v1.json").string()));
  const Timeline timeline = TimelineOf(stored / "tuned_v1.csv", costs);
  EXPECT_DOUBLE_EQ(timeline.step, 100.2);
  EXPECT_THAT(timeline.peak_memory, ElementsAre(12, 10));
  EXPECT_EQ(
      Must(ReadLayerSplit((stored / "ranges_v1.json").string())).num_stages(),
      4);
  EXPECT_THAT(SerializeCosts(costs),
              ::testing::Not(::testing::HasSubstr("version")));
}

TEST(MemoryTest, APeakIsTheSumOfItsParts) {
  const Costs costs = {.memory_forward = 100,
                       .memory_input = -30,
                       .memory_weight = -70,
                       .transient_forward = 5,
                       .transient_input = 8,
                       .weights = 1000,
                       .gradients = 2000,
                       .optimizer_state = 4000,
                       .boundary = 2};
  const Timeline timeline = TimelineOf("zb-h1:p=2,m=4", costs);
  const double resident = 7000 + 2 * kLeastBuffers;
  // Rank 1 holds one microbatch for its I, and one for its W.
  EXPECT_THAT(timeline.peak_memory,
              ElementsAre(resident + 208, resident + 178));
  const MemoryParts& parts = timeline.parts[1];
  EXPECT_EQ(parts.total(), timeline.peak_memory[1]);
  EXPECT_EQ(Describe(parts, false),
            "optimiser state 4000, gradients 2000, weights 1000, activations "
            "100, kept for W 70, buffers 10, transient 8");
  EXPECT_EQ(Must(ParseCosts(SerializeCosts(costs))), costs);
}

TEST(MemoryTest, AWholeBackwardNeverHoldsWhatAnInputHalfLeaves) {
  Costs costs = {.memory_forward = 10, .memory_input = 6, .memory_weight = -16};
  EXPECT_EQ(TimelineOf("1f1b:p=1,m=2", costs).most_memory(), 16);
  costs.transient_backward = 2;
  EXPECT_EQ(TimelineOf("1f1b:p=1,m=2", costs).most_memory(), 12);
}

TEST(MemoryTest, ATiedCopyTakesNoRoomOnTheFirstStagesRank) {
  const Costs costs = {.weights = 100, .tied_copy = {0, 0, 0, 40}};
  EXPECT_EQ(TimelineOf("zb-v:p=2,m=2", costs).parts[0].weights, 160);
  EXPECT_EQ(TimelineOf("interleaved:p=2,m=2", costs).parts[1].weights, 200);
}

TEST(MemoryTest, ATiedCopyOnAnotherRankTakesTime) {
  const Costs costs = {
      .weights = 100, .tied_copy = {0, 0, 0, 40}, .tied_exchange = 7};
  EXPECT_EQ(OptimizerSteps(costs, {0, 1, 1, 0}, 2),
            std::vector<double>({0, 0}));
  EXPECT_EQ(OptimizerSteps(costs, {0, 1, 1, 2}, 3),
            std::vector<double>({7, 0, 7}));
}

TEST(MemoryTest, TheOptimiserCanBeThePeak) {
  const Costs costs = {.weights = 10,
                       .transient_optimizer = {3, 4},
                       .transient_optimizer_summed = 2};
  const Schedule schedule = Must(LoadSchedule("interleaved:p=1,m=1"));
  EXPECT_EQ(Must(Simulate(schedule, costs)).most_memory(), 28);
  const auto finding = [&](double budget) {
    return Validate(schedule, {.costs = costs, .max_memory = budget})
        .findings.at(0)
        .diagnostic.message;
  };
  EXPECT_THAT(finding(25), ::testing::HasSubstr("in the optimiser's step"));
  EXPECT_THAT(finding(21), ::testing::HasSubstr("at 1F0"));
  EXPECT_THAT(finding(19), ::testing::HasSubstr("before its first action"));
}

TEST(TimeTest, EachLinkHasItsOwnDelay) {
  Costs costs = {.comm = 1,
                 .boundary = {10, 20, 40, 0},
                 .bandwidth = 10,
                 .ranks_per_node = 2,
                 .comm_between_nodes = 3,
                 .bandwidth_between_nodes = 2};
  const double trip = 12 + 2 * ((1 + 1) + (3 + 10) + (1 + 4));
  EXPECT_EQ(TimelineOf("1f1b:p=4,m=1", costs).step, trip);
  costs.message_overhead = 0.5;
  costs.optimizer_step = {1, 7, 1, 1};
  const Timeline timeline = TimelineOf("1f1b:p=4,m=1", costs);
  EXPECT_EQ(timeline.step, trip + 12 * 0.5 + 7);
  EXPECT_EQ(timeline.span, trip + 12 * 0.5 + 1);
}

TEST(TimeTest, PairsGainWhatTheyOverlap) {
  const Costs costs = {.forward = 4, .overlap = 0.5};
  EXPECT_EQ(costs.Duration(
                Must(ParseSchedule("0F0,(0F1;0B0)OVERLAP_F_B,0B1")).rows[0][1]),
            5);
  EXPECT_LT(TimelineOf("dualpipe-v:p=4,m=32", {.overlap = 0.5}).step,
            0.9 * TimelineOf("zb-v:p=4,m=32", {.overlap = 0.5}).step);
}

TEST(MemoryTest, AnyPlanKeepsToTheBuffersThatAreChargedAndAnyPathAddsUp) {
  for (int seed = 0; seed < Seeds(150); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Schedule schedule = SomeSchedule(random);
    Costs costs = SomeCosts(random, schedule.num_stages());
    for (int stage = 0; stage < schedule.num_stages(); ++stage)
      costs.boundary.Append(static_cast<double>(1 + random() % 8));
    costs.bandwidth = 4;
    costs.bandwidth_between_nodes = 1;
    costs.ranks_per_node = 2;
    costs.message_overhead = 0.25 * static_cast<double>(random() % 2);
    costs.overlap = 0.25 * static_cast<double>(random() % 5);
    costs.optimizer_step = 2;
    const std::vector<int> caps = Must(BufferCaps(schedule));
    const Plan plan =
        Must(Lower(schedule, {.costs = costs,
                              .send_shapes = seed % 3 == 0,
                              .streams = seed % 2 == 0 ? StreamMode::kOne
                                                       : StreamMode::kLink}));
    for (int rank = 0; rank < schedule.num_ranks(); ++rank)
      EXPECT_LE(plan.ranks[rank].num_slots, caps[rank]);

    const Analysis analysis = Must(Analyze(schedule, costs));
    double total = analysis.timeline.optimizer_step;
    for (const PathStep& step : analysis.critical_path) {
      const Interval& time =
          analysis.timeline.rows[step.at.rank][step.at.index];
      total += step.delay + time.end - time.start;
      if (step.via == Cause::Kind::kRank) {
        EXPECT_EQ(step.delay, 0);
      }
    }
    EXPECT_EQ(total, analysis.timeline.step);
  }
}

TEST(MemoryTest, ReadsSizes) {
  for (const auto& [text, bytes] : {std::pair("80GB", 80e9),
                                    {"1.5 GiB", 1.5 * (1 << 30)},
                                    {"512mib", 512.0 * (1 << 20)},
                                    {" 3e2MB ", 3e8}}) {
    EXPECT_EQ(Must(ParseMemoryLimit(text)).value, bytes);
    EXPECT_THAT(CheckUnits(Must(ParseMemoryLimit(text)), {}),
                FailsWith("the costs have none"));
  }
  EXPECT_THAT(CheckUnits(Must(ParseMemoryLimit("80")), {.has_units = true}),
              FailsWith("80 has no unit"));
  for (const char* text : {"", "GB", "80G", "80,5GB", "80 GB each"})
    EXPECT_THAT(ParseMemoryLimit(text), FailsWith("is not a number")) << text;
}

LayerCosts LayersOf(const std::string& kinds) {
  return {.num_layers = static_cast<int>(kinds.size()), .kinds = kinds};
}

TEST(LayoutTest, ReadsAndWritesMegatronsNotation) {
  const LayerCosts layers = LayersOf("E" + std::string(61, 't') + "mL");
  const Schedule schedule = Must(LoadSchedule("interleaved:p=16,m=16"));
  const LayerSplit split = Must(ParseLayout("Ettt|(tt|)*29,m|L", layers));
  ASSERT_EQ(split.num_stages(), 32);
  EXPECT_EQ(split.stages[1], (LayerRange{4, 6}));
  EXPECT_EQ(split.stages[30], (LayerRange{62, 63}));
  EXPECT_EQ(LayoutOf(split, layers, schedule), "Ettt|(tt|)*29m|L");
  EXPECT_EQ(LayoutOf(split, layers, Must(LoadSchedule("zb-v:p=16,m=16"))),
            std::nullopt);
  EXPECT_EQ(Must(ParseLayout("(Et*2|)*1, t*3 L", {.num_layers = 7})),
            (LayerSplit{{{0, 3}, {3, 7}}}));
}

TEST(LayoutTest, AnEmptyStagePassesItsInputOn) {
  LayerCosts layers = LayersOf("EtL");
  layers.costs.boundary = {3, 5, 0};
  const Costs costs =
      Must(StageCosts({layers, Must(ParseLayout("Et||L", layers))},
                      Must(LoadSchedule("1f1b:p=3,m=3"))));
  EXPECT_EQ(costs.forward, PerStage({2, 0, 1}));
  EXPECT_EQ(costs.memory_forward, PerStage({2, 0, 1}));
  EXPECT_EQ(costs.boundary, PerStage({5, 5, 0}));
}

TEST(LayoutTest, NamesTheCauseOfABadOne) {
  constexpr std::pair<const char*, const char*> kCases[] = {
      {"Ett|tL", "has 3 blocks (t), and the model has 4"},
      {"Etttt", "has 0 output layers"},
      {"Ettttm|L", "has 1 multi-token head (m), and the model has 0"},
      {"tE|tttL", "E first"},
      {"Ett|txL", "at character 6: expected E, t"},
      {"E((t)*2)*2L", "do not nest"},
      {"E(tt|L", "not closed"},
      {"Et*|L", "the number of repeats"},
      {"E(t*100000)*100000L", "too long"},
      {"Et*99999999999999999999L", "the number of repeats"}};
  for (const auto& [text, error] : kCases)
    EXPECT_THAT(ParseLayout(text, LayersOf("EttttL")), FailsWith(error))
        << text;
}

}  // namespace
}  // namespace pipeloom::test
