// Offloading on the simulated accelerator: gradients, memory and time.

#include <ATen/ATen.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/tune.h"
#include "tests/support/environment.h"
#include "tests/support/offloads.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"
#include "tests/torch_support/streams_clock.h"

namespace pipeloom::test {
namespace {

// Saves its input, views, one tensor twice, a mask and its output.
void ThriftlessStage(StageBuilder& builder) {
  builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
    const at::Tensor y = x.mm(w);
    const Tensors halves = y.chunk(2, 1);
    const at::Tensor gate = halves[0] * halves[1].sigmoid();
    return (at::cat({gate, gate * gate}, 1) + y.masked_fill(y > 1, 0)).tanh();
  };
}

TEST(OffloadTest, GivesReferenceGradientsUnderAnyDelays) {
  const std::vector<std::string> names = {
      "1f1b:p=3,m=4",          "zb-v:p=2,m=3",       "gpipe:p=2,m=3",
      "interleaved:p=2,m=4",   "dualpipe-v:p=2,m=4", "zb-h1:p=3,m=4",
      "interleaved-zb:p=2,m=2"};
  for (int seed = 0; seed < Seeds(21); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Scenario scenario = DefaultScenario(names[seed % names.size()]);
    scenario.schedule = WithOffloads(scenario.schedule, random);
    // The fourth step ends in another Plan.
    scenario.ops.resize(5, scenario.ops[0]);
    scenario.ops[2].evaluate = true;
    scenario.build = [recompute = random() % 4 == 0](StageBuilder& builder) {
      ThriftlessStage(builder);
      builder.stage.recompute = recompute && builder.index() % 2 == 1;
    };
    if (random() % 2 == 0) scenario.options.shapes = Shapes::kDynamic;
    sim::Machine machine({.devices = scenario.schedule.num_ranks(),
                          .seed = static_cast<uint64_t>(seed),
                          .implicit_launch_order = random() % 2 == 0});
    EXPECT_TRUE(MatchesUnpipelined(
        scenario,
        ClusterOn(machine, random() % 2 == 0 ? Wire::kNccl : Wire::kC10d)));
    if (seed >= 7) continue;
    EXPECT_TRUE(MatchesUnpipelined(scenario));
  }
}

TEST(OffloadTest, NoHostWaitsForACopy) {
  std::mt19937 random(0);
  Scenario scenario = DefaultScenario("gpipe:p=1,m=4");
  scenario.schedule = WithOffloads(scenario.schedule, random);
  sim::Machine machine;
  std::vector<int64_t> waits;
  const Hook count = [&](const HookEvent& event) {
    if (event.kind == HookKind::kStep)
      waits.push_back(machine.report().host_waits);
    return absl::OkStatus();
  };
  scenario.on_start = [&](Executor& executor) {
    executor.hooks().AddPre(count);
    executor.hooks().AddPost(count);
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine)));
  EXPECT_EQ(waits.at(3), waits.at(2));
}

Schedule Tuned(const ScheduleSize& size, const Costs& costs, double memory) {
  TuneOptions options;
  options.max_memory = memory;
  options.iterations = 200;
  options.offload = true;
  return Must(Tune(size, costs, options)).schedule;
}

TEST(OffloadTest, ThePeakIsAsPredicted) {
  constexpr int64_t kRows = 64, kCopies = 256;
  // All else is small beside the one wide tensor that a stage saves.
  constexpr double kSaved = kRows * kCopies * kWidth * sizeof(double);
  const Costs costs = {.offload = 1};
  Scenario scenario = DefaultScenario("interleaved-zb:p=4,m=16");
  scenario.options.costs = costs;
  scenario.ops = ThreeSteps(16 * kRows);
  scenario.ops.resize(5, scenario.ops[0]);
  scenario.build = [](StageBuilder& builder) {
    builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
      const at::Tensor wide = x.detach().repeat({1, kCopies}).tanh_();
      return x + wide.narrow(1, 0, kWidth).mm(w);
    };
  };
  for (const double limit : {4, 5}) {
    scenario.schedule = Tuned({4, 16, 2}, costs, limit);
    const Timeline predicted = Must(Simulate(scenario.schedule, costs));
    ASSERT_GT(predicted.host_memory[0], 0);
    sim::Machine machine({.devices = 4});
    EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine)));
    for (int rank = 0; rank < 4; ++rank) {
      const double ratio = static_cast<double>(machine.peak_bytes(rank)) /
                           (kSaved * predicted.peak_memory[rank]);
      std::printf("%g activations on rank %d: %.3f of that\n",
                  predicted.peak_memory[rank], rank, ratio);
      EXPECT_NEAR(ratio, 1, 0.05);
    }
  }
}

TEST(OffloadTest, SixActivationsDoTheWorkOfThirtyTwo) {
  const Costs costs = {.offload = 1};
  Scenario keeping = DefaultScenario("interleaved-zb:p=8,m=64,v=4");
  keeping.options.costs = costs;
  keeping.ops.resize(2);
  Scenario offloading = keeping;
  offloading.schedule = Tuned({8, 64, 4}, costs, 6);
  const Timeline kept = Must(Simulate(keeping.schedule, costs));
  const Timeline moved = Must(Simulate(offloading.schedule, costs));
  EXPECT_EQ(kept.most_memory(), 32);
  EXPECT_LE(moved.most_memory(), 6);
  EXPECT_LE(moved.step, 1.03 * kept.step);
  const double on_streams = StepOnTheStreamsClock(offloading);
  std::printf("%g kept, %g offloaded, %g on streams\n", kept.step, moved.step,
              on_streams);
  EXPECT_GE(on_streams, moved.step);
  EXPECT_LE(on_streams, 1.03 * kept.step);
}

TEST(OffloadTest, AFullHostIsAnErrorThatNamesTheStage) {
  Scenario scenario = DefaultScenario("gpipe:p=2,m=2");
  scenario.schedule =
      Must(ParseSchedule("0F0,0F1,0B0,0B1\n"
                         "1F0,1OFFLOAD0,1F1,1RELOAD0,1B0,1B1"));
  scenario.options.max_host_memory = 16;
  sim::Machine machine({.devices = 2});
  const Outcome outcome = RunPipelined(scenario, ClusterOn(machine));
  EXPECT_FALSE(outcome.statuses[0].ok());
  EXPECT_THAT(outcome.statuses[1], FailsWith("the host is out of memory"));
  EXPECT_THAT(outcome.statuses[1], FailsWith("stage 1"));
  EXPECT_THAT(machine.report().races, testing::IsEmpty());
}

}  // namespace
}  // namespace pipeloom::test
