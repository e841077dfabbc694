// The tuner, on costs that give more than activations and one delay.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>

#include "pipeloom/ir/estimate.h"
#include "pipeloom/ir/layout.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/tune.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace pipeloom::test {
namespace {

LayerCosts RandomLayers(std::mt19937& random) {
  const auto draw = [&](int most) {
    return static_cast<double>(random() % (most + 1));
  };
  LayerCosts layers = {.num_layers = 8 + static_cast<int>(random() % 5)};
  Costs& costs = layers.costs;
  for (int layer = 0; layer < layers.num_layers; ++layer) {
    for (const CostField& field : kCostFields) {
      if (field.measure != Measure::kChange)
        (costs.*field.member).Append(draw(4));
    }
    const double kept = 8 + draw(8), left = 4 + draw(16);
    costs.memory_forward.Append(kept);
    costs.memory_input.Append(left - kept);
    costs.memory_weight.Append(-left);
    layers.memory_checkpoint.Append(1 + draw(2));
  }
  costs.tied_copy = 0.0;
  costs.comm = draw(1);
  costs.bandwidth = 4;
  costs.bandwidth_between_nodes = 1;
  costs.ranks_per_node = 2;
  costs.message_overhead = draw(1) / 4;
  costs.overlap = draw(2) / 2;
  costs.has_units = true;
  return layers;
}

TEST(TuneUnitsTest, TheResultFitsLosesToNoNamedScheduleAndKeepsToItsBound) {
  for (int seed = 0; seed < Seeds(40); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const LayerCosts layers = RandomLayers(random);
    const ScheduleSize size = {2 + seed % 3, 4 + seed % 7, 1 + seed / 3 % 2};
    const Costs costs = StageCosts(
        layers,
        EvenSplit(layers.num_layers, size.ranks * size.stages_per_rank));
    const double usual =
        Must(Simulate(Must(Registry::Global().Generate("interleaved", size)),
                      costs))
            .most_memory();
    const TuneOptions options = {
        .objective = seed % 4 == 0 ? Objective::kSpan : Objective::kStep,
        .max_memory = usual * (1 + 0.1 * static_cast<double>(random() % 6)),
        .iterations = 120,
        .threads = 1};
    for (const TuneResult& result : {Must(Tune(size, costs, options)),
                                     Must(TuneLayers(size, layers, options))}) {
      EXPECT_OK(Verify(result.schedule));
      EXPECT_EQ(Must(Simulate(result.schedule, result.costs)).most_memory(),
                result.peak_memory);
      EXPECT_LE(result.peak_memory, options.max_memory * (1 + 1e-9));
      EXPECT_GE(result.value, result.lower_bound * (1 - 1e-9));
      for (const TuneResult::Named& named : result.named) {
        if (!named.fits) continue;
        EXPECT_LE(result.value, 1.005 * named.value * (1 + 1e-9)) << named.name;
        EXPECT_GE(named.value, result.lower_bound * (1 - 1e-9)) << named.name;
      }
    }
  }
}

LayerCosts SmallLlama() {
  constexpr char kConfig[] =
      R"({"model_type": "llama", "num_hidden_layers": 16})";
  return Must(EstimateLayers(kConfig, Must(LoadDevice("a100")),
                             {.sequence = 4096}))
      .layers;
}

TEST(TuneUnitsTest, SpendsNoMemoryOnAGainOfHalfAPercent) {
  Costs costs = {.backward_weight = 0.01};
  const double fastest = Must(Tune({4, 32}, costs, {.iterations = 400})).value;
  costs.has_units = true;
  const TuneResult result = Must(Tune({4, 32}, costs, {.iterations = 400}));
  EXPECT_LE(result.value, 1.005 * fastest);
  EXPECT_EQ(result.peak_memory, 4);
}

TEST(TuneUnitsTest, TakesPairsWhereTheyWin) {
  const TuneResult result =
      Must(Tune({4, 32, 2}, {.overlap = 1}, {.iterations = 50}));
  EXPECT_EQ(result.schedule, Must(LoadSchedule("dualpipe-v:p=4,m=32")));
  EXPECT_LE(result.lower_bound, result.value);
}

TEST(TuneUnitsTest, ComparesWithRecomputationAndGivesALayout) {
  const LayerCosts layers = SmallLlama();
  const TuneResult result = Must(
      TuneLayers({4, 8, 1}, layers, {.max_memory = 22e9, .iterations = 200}));
  for (const TuneResult::Named& named : result.named) {
    if (named.name == "1f1b:p=4,m=8") {
      EXPECT_EQ(named.fits, named.recomputes);
    }
  }
  EXPECT_EQ(std::ranges::count(result.named, "1f1b:p=4,m=8",
                               &TuneResult::Named::name),
            2);
  LayerSplit split = result.split;
  for (LayerRange& range : split.stages) range.recompute = false;
  EXPECT_EQ(Must(ParseLayout(result.layout.value_or(""), layers)), split);
}

TEST(TuneUnitsTest, TakesWholeBackwardsWhereOnlyTheyFit) {
  const Costs costs = {.memory_forward = 10,
                       .memory_input = 6,
                       .memory_weight = -16,
                       .transient_backward = 2};
  EXPECT_EQ(Must(Tune({2, 4}, costs, {.max_memory = 12, .iterations = 10}))
                .peak_memory,
            12);
  EXPECT_THAT(Tune({2, 4}, costs, {.max_memory = 11}),
              FailsWith("would do is 12"));
}

TEST(TuneUnitsTest, SaysWhatIsTooLargeAndWhatWouldDo) {
  const LayerCosts layers = SmallLlama();
  const auto tune = [&](double limit) {
    return TuneLayers({4, 8}, layers, {.max_memory = limit, .iterations = 20});
  };
  EXPECT_THAT(tune(8e9),
              FailsWith("then holds, largest first: optimiser state 1"));
  const std::string message(tune(8e9).status().message());
  const size_t start = message.find("would do is ") + 12;
  const std::string least =
      message.substr(start, message.find(". Rank") - start);
  EXPECT_OK(tune(Must(ParseMemoryLimit(least)).value));
}

}  // namespace
}  // namespace pipeloom::test
