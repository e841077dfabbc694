// The executor on the simulated accelerator: right under any timing, with no
// host wait, and with its messages hidden behind compute.

#include <ATen/ATen.h>

#include <algorithm>
#include <barrier>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/lowering/rewrites.h"
#include "pipeloom/schedules/registry.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"
#include "tests/torch_support/streams_clock.h"

namespace pipeloom::test {
namespace {

// One step that learns the shapes, and one that knows them.
Scenario TwoSteps(const Generator& generator, int ranks, int microbatches) {
  Scenario scenario = DefaultScenario(
      absl::StrCat(generator.name, ":p=", ranks, ",m=", microbatches));
  scenario.ops.resize(2);
  for (Op& op : scenario.ops)
    op.options.return_outputs = generator.forward_only;
  return scenario;
}

// Adds every collective that the executor has.
Scenario WithCollectives(Scenario scenario) {
  scenario.build = [](StageBuilder& builder) {
    const at::Tensor w = builder.first() || builder.last() ? builder.Tied("t")
                                                           : builder.Weight();
    builder.stage.forward = [w](const at::Tensor& x) { return x.mm(w).tanh(); };
  };
  scenario.replicas = 2;
  scenario.options.share_loss = true;
  scenario.ops = ThreeSteps(scenario.schedule.num_microbatches, 2);
  for (Op& op : scenario.ops) op.options.max_grad_norm = 0.1;
  return scenario;
}

// By the generator's place in the registry, so that a long sweep can be
// sharded.
class EveryScheduleTest : public testing::TestWithParam<size_t> {};

TEST_P(EveryScheduleTest, TrainsWithNoRaceAndNoHang) {
  const Generator& generator = *Registry::Global().List()[GetParam()];
  for (int ranks : {2, 3, 4}) {
    Scenario scenario = TwoSteps(generator, ranks, ranks + 1);
    scenario.build = [](StageBuilder& builder) {
      builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
        return x.mm(w);
      };
    };
    // The first step learns the shapes, and the fourth ends in another Plan.
    // Small gradients keep the steps stable.
    const int seeds_per_start = std::min(Seeds(4), kSeedsPerStart);
    scenario.ops.resize(1 + seeds_per_start, scenario.ops[1]);
    for (Op& op : scenario.ops) op.options.loss_scale = 1e-3;
    const Outcome expected = RunUnpipelined(scenario);
    for (int done = 0; done < Seeds(4); done += seeds_per_start) {
      for (int variant = 0; variant < 4; ++variant) {
        const Wire wire = variant % 2 == 0 ? Wire::kNccl : Wire::kC10d;
        const bool links = variant >= 2;
        // So that even the quick share has every timing.
        const uint64_t seed = done + GetParam() + 2 * ranks;
        SCOPED_TRACE(absl::StrCat(scenario.schedule.name, ", from seed ", seed,
                                  wire == Wire::kC10d ? ", c10d" : ", nccl",
                                  links ? ", links" : ""));
        sim::Machine machine(
            {.devices = ranks, .seed = seed, .implicit_launch_order = links});
        scenario.on_result = [&](Executor& executor, int op,
                                 const StepResult&) {
          if (executor.transport().rank() == 0) machine.Reseed(seed + op);
        };
        const Cluster cluster = ClusterOn(machine, wire);
        EXPECT_TRUE(Agree(RunPipelined(scenario, cluster), expected));
        ASSERT_OK(cluster.check());
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, EveryScheduleTest,
                         testing::Range(size_t{0},
                                        Registry::Global().List().size()));

class EitherWireTest : public testing::TestWithParam<Wire> {};

TEST_P(EitherWireTest, OrdersTheCollectivesOfSeveralCommunicators) {
  for (uint64_t seed = 0; seed < Seeds(6); ++seed) {
    SCOPED_TRACE(seed);
    sim::Machine machine(
        {.devices = 6, .seed = seed, .implicit_launch_order = seed % 7 > 3});
    Scenario scenario = WithCollectives(DefaultScenario(
        seed % 4 < 2 ? "interleaved-zb:p=3,m=3" : "1f1b:p=3,m=4"));
    if (seed % 5 == 4) scenario.options.shapes = Shapes::kDynamic;
    EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine, GetParam())));
  }
}

// The host waits of all ranks during each step.
std::vector<int64_t> HostWaitsByStep(Scenario scenario, Wire wire,
                                     bool links = false) {
  const int ranks = scenario.schedule.num_ranks() * scenario.replicas;
  sim::Machine machine({.devices = ranks, .implicit_launch_order = links});
  std::vector<int64_t> counts;
  std::barrier all(
      ranks, [&]() noexcept { counts.push_back(machine.report().host_waits); });
  const Hook meet = [&](const HookEvent& event) {
    if (event.kind == HookKind::kStep) all.arrive_and_wait();
    return absl::OkStatus();
  };
  scenario.on_start = [&](Executor& executor) {
    executor.hooks().AddPre(meet);
    executor.hooks().AddPost(meet);
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, ClusterOn(machine, wire)));
  std::vector<int64_t> waits;
  for (size_t i = 0; i < counts.size(); i += 2) {
    waits.push_back(counts[i + 1] - counts[i]);
  }
  return waits;
}

TEST_P(EitherWireTest, OnlyTheFirstStepAndTheSwitchMakeAHostWait) {
  using testing::ElementsAre;
  using testing::Gt;
  for (const Generator* generator : Registry::Global().List()) {
    EXPECT_THAT(HostWaitsByStep(TwoSteps(*generator, 3, 4), GetParam()),
                ElementsAre(Gt(0), 0))
        << generator->name;
  }
  Scenario scenario = WithCollectives(DefaultScenario("zb-h1:p=3,m=4"));
  scenario.options.seed = 1;
  scenario.ops.resize(6, scenario.ops[0]);
  for (const bool links : {false, true}) {
    EXPECT_THAT(HostWaitsByStep(scenario, GetParam(), links),
                ElementsAre(Gt(0), 0, 0, Gt(0), 0, 0));
  }
}

TEST_P(EitherWireTest, ChangingShapesMakeNoHostWait) {
  using testing::_;
  for (const Generator* generator : Registry::Global().List()) {
    Scenario scenario = TwoSteps(*generator, 3, 4);
    scenario.options.shapes = Shapes::kDynamic;
    scenario.ops.resize(6, scenario.ops[0]);
    // Sizes rise and fall, within a step and from one to the next.
    for (int step = 0; step < 6; ++step) {
      Op& op = scenario.ops[step];
      op.batch.clear();
      op.microbatches.resize(1);
      for (int i = 0; i < 4; ++i) {
        op.microbatches[0].push_back(RandomBatch(
            absl::StrCat(step, i), {1 + step + (3 * i + step) % 5}));
      }
    }
    for (const bool links : {false, true}) {
      EXPECT_THAT(HostWaitsByStep(scenario, GetParam(), links),
                  testing::ElementsAre(_, 0, 0, _, 0, 0))
          << generator->name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, EitherWireTest,
                         testing::Values(Wire::kNccl, Wire::kC10d),
                         [](const auto& info) {
                           return info.param == Wire::kNccl ? "Nccl" : "C10d";
                         });

TEST(OverlapTest, PairsStayWholeOnlyIfARankTakesThemOver) {
  Scenario scenario = DefaultScenario("dualpipe-v:p=4,m=8");
  scenario.ops.resize(2);
  scenario.options.costs.comm = 0.5;
  const double apart = StepOnTheStreamsClock(scenario);
  scenario.options.run_overlapped = [](const OverlappedPair& pair) {
    pair.forward();
    pair.backward();
  };
  EXPECT_LT(apart, StepOnTheStreamsClock(scenario));
}

TEST(OverlapTest, MessagesHideBehindCompute) {
  for (const Generator* generator : Registry::Global().List()) {
    std::string line;
    // The quick share is one size.
    for (auto [ranks, microbatches] :
         {std::pair(2, 4), {3, 6}, {4, 8}, {4, 16}, {8, 16}}) {
      if (Seeds(1) == 1 && microbatches != 8) continue;
      Scenario scenario = TwoSteps(*generator, ranks, microbatches);
      scenario.options.costs.comm = 0.25;
      const double predicted =
          Must(Simulate(SplitPairs(scenario.schedule), scenario.options.costs))
              .step;
      const double ratio = StepOnTheStreamsClock(scenario) / predicted;
      EXPECT_GE(ratio, 1) << scenario.schedule.name;
      EXPECT_LE(ratio, 1.02) << scenario.schedule.name;
      absl::StrAppendFormat(&line, "  p=%d,m=%d %+.2f%%", ranks, microbatches,
                            100 * (ratio - 1));
    }
    std::printf("%-15s%s\n", generator->name.c_str(), line.c_str());
  }
}

}  // namespace
}  // namespace pipeloom::test
