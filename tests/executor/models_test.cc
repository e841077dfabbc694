// What real models and trainers bring, beyond the field cases.

#include <ATen/autocast_mode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeloom/executor/transports/local.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom::test {
namespace {

// In-process, and with every stream wait checked on the simulated accelerator.
void ExpectMatch(const Scenario& scenario, double tolerance = 1e-10) {
  EXPECT_TRUE(MatchesUnpipelined(scenario, LocalCluster(), tolerance));
  static int seed = 0;
  EXPECT_TRUE(MatchesUnpipelined(
      scenario,
      SimCluster(scenario.schedule.num_ranks() * scenario.replicas, ++seed),
      tolerance));
}

void TiedEverywhere(StageBuilder& builder) {
  builder.stage.forward = [w = builder.Weight(),
                           tied = builder.Tied("shared")](const at::Tensor& x) {
    return x.matmul(w).tanh().matmul(tied);
  };
}

TEST(BoundaryTest, EveryDtypeAndEveryOddTensorTravels) {
  Scenario scenario = DefaultScenario("zb-v:p=2,m=2");
  const auto extras = [](const at::Tensor& x) {
    Tensors all = {at::Tensor(), x.new_empty({0, 3}), x.new_ones({}),
                   x.new_ones({1}).expand({5, 2}),
                   x.new_ones({2})
                       .to(at::kComplexDouble)
                       .mul(c10::complex<double>(0, 1))
                       .conj()};
    for (const auto dtype :
         {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong,
          at::kHalf, at::kBFloat16, at::kFloat, at::kComplexFloat,
          at::kFloat8_e4m3fn}) {
      all.push_back(at::arange(6, x.options()).view({1, 2, 3}).to(dtype));
    }
    return all;
  };
  scenario.build = [&](StageBuilder& builder) {
    builder.stage.forward = [&, w = builder.Weight()](
                                const Tensors& in,
                                const StageContext& context) {
      Tensors out = extras(in[0]);
      for (int index = 0; context.stage > 0 && index < out.size(); ++index)
        EXPECT_TRUE(Near(in.at(index + 1), out[index], 0)) << index;
      out.insert(out.begin(), in[0].matmul(w));
      out.resize(context.stage == 3 ? 1 : out.size());
      return out;
    };
  };
  ExpectMatch(scenario);
  EXPECT_TRUE(MatchesUnpipelined(scenario, GlooCluster()));
}

TEST(BoundaryTest, AStageMayEditItsInputInPlace) {
  for (const bool recompute : {false, true}) {
    Scenario scenario = DefaultScenario("zb-v:p=2,m=4");
    scenario.schedule.skips = {{1, 3}};
    scenario.build = [&](StageBuilder& builder) {
      builder.stage.recompute = recompute;
      builder.stage.forward = [w = builder.Weight()](const Tensors& in) {
        return in[0].mul_(0.5).relu_().matmul(w) + in.back();
      };
    };
    ExpectMatch(scenario);
  }
}

TEST(BoundaryTest, AnEditInPlaceNeverReachesTheProducersWeight) {
  Scenario scenario = DefaultScenario("zb-v:p=2,m=4");
  scenario.build = [](StageBuilder& builder) {
    builder.stage.forward =
        [w = builder.Weight(),
         table = builder.Weight("table", {kWidth})](const Tensors& in) {
          const at::Tensor y = in[0].matmul(w);
          return Tensors{in.size() == 1 ? y : y + in[1].mul_(2), table};
        };
  };
  scenario.options.loss = [](const Tensors& out, const Tensors& targets) {
    return MeanSquaredError(out[0].tanh(), targets[0]);
  };
  ExpectMatch(scenario);
}

// Some kernels draw other random numbers for other strides.
TEST(BoundaryTest, ARecomputedForwardSeesTheSameStrides) {
  Scenario scenario = DefaultScenario("zb-v:p=1,m=1");
  std::vector<std::vector<int64_t>> strides;
  scenario.build = [&](StageBuilder& builder) {
    builder.stage.recompute = builder.last();
    builder.stage.forward = [&, w = builder.Weight()](
                                const at::Tensor& x,
                                const StageContext& context) {
      if (context.stage == 1) strides.push_back(x.strides().vec());
      return at::cat({x.matmul(w), x}, 1).narrow(1, 1, kWidth);
    };
  };
  RunPipelined(scenario, LocalCluster());
  ASSERT_EQ(strides.size(), 6);
  EXPECT_THAT(strides, testing::Each(strides[0]));
}

TEST(BoundaryTest, AnInputThatGoesUnusedInALaterStepGetsZeros) {
  Scenario scenario = DefaultScenario("1f1b:p=2,m=2");
  scenario.build = [](StageBuilder& builder) {
    builder.stage.forward =
        [w = builder.Weight()](const Tensors& in, const StageContext& context) {
          const at::Tensor y = in[0].matmul(w);
          return context.stage == 0
                     ? Tensors{y, y.sin()}
                     : Tensors{context.step == 1 ? y : y * in[1]};
        };
  };
  ExpectMatch(scenario);
}

TEST(BoundaryTest, ForgetShapesLetsStaticShapesChange) {
  Scenario scenario = DefaultScenario("interleaved:p=2,m=2,v=2");
  scenario.ops[2].batch = {RandomBatch("longer", {6, 3})};
  scenario.on_result = [](Executor& executor, int op, const StepResult&) {
    if (op == 1) executor.ForgetShapes();
  };
  ExpectMatch(scenario);
}

// Two encoder stages, whose result every decoder stage attends to, while the
// decoder's own input skips the encoder.
TEST(SkipTest, AnEncoderDecoderTrains) {
  for (const char* name : {"1f1b:p=5,m=3", "zb-v:p=3,m=4",
                           "interleaved:p=2,m=3,v=3", "dualpipe-v:p=3,m=6"}) {
    Scenario scenario = {.schedule = Must(LoadSchedule(name))};
    scenario.schedule.skips = {{0, 2}};
    for (int stage = 3; stage < scenario.schedule.num_stages(); ++stage)
      scenario.schedule.skips.push_back({1, stage});
    for (int step = 0; step < 3; ++step) {
      Batch batch = RandomBatch(absl::StrCat(step), {7, 3});
      batch.inputs.insert(batch.inputs.begin(),
                          Random(absl::StrCat("source", step), {7, 5, kWidth}));
      scenario.ops.push_back({.batch = {batch}});
    }
    scenario.build = [](StageBuilder& builder) {
      if (builder.first()) builder.stage.routes = {{1, {0}}, {2, {1}}};
      builder.stage.forward = [w = builder.Weight()](
                                  const Tensors& in,
                                  const StageContext& context) -> Tensors {
        if (context.stage == 0) return {in[0].matmul(w), in[1].matmul(w)};
        if (context.stage == 1) return {in[0].matmul(w).tanh()};
        const at::Tensor& memory = in.at(context.stage == 2 ? 0 : 1);
        const at::Tensor& x = in.at(context.stage == 2 ? 1 : 0);
        return {x + x.matmul(w)
                        .matmul(memory.transpose(1, 2))
                        .softmax(-1)
                        .matmul(memory)};
      };
    };
    ExpectMatch(scenario);
  }
}

TEST(LossTest, EveryReductionWithAScaleAndOutputs) {
  for (const Reduction reduction :
       {Reduction::kMean, Reduction::kSum, Reduction::kMicrobatchMean}) {
    Scenario scenario = DefaultScenario("zb-h1:p=2,m=3");
    scenario.options.reduction = reduction;
    scenario.options.share_loss = true;
    scenario.ops = ThreeSteps(7);
    for (Op& op : scenario.ops)
      op.options = {.loss_scale = 0.25, .return_outputs = true};
    ExpectMatch(scenario);
  }
}

TEST(LossTest, ARankNeedsOnlyItsOwnData) {
  const Schedule schedule = Must(LoadSchedule("1f1b:p=3,m=2"));
  EXPECT_OK(RunLocalRanks(3, [&](const std::shared_ptr<Transport>& transport) {
    const int rank = transport->rank();
    const auto executor = Must(Executor::Create(
        schedule, {{rank, [](const at::Tensor& x) { return x + 1; }}},
        {.loss = MeanSquaredError, .transport = transport}));
    const Batch batches[] = {
        {.inputs = {at::zeros({3})}}, {}, {.targets = {at::ones({3})}}};
    const StepResult result = Must(executor->Step(batches[rank]));
    EXPECT_TRUE(
        Near(result.loss, rank == 2 ? at::full({}, 4.0F) : at::Tensor(), 1e-6));
    EXPECT_THAT(result.outputs, testing::IsEmpty());
    return absl::OkStatus();
  }));
}

TEST(AutocastTest, TheCallersAutocastCoversForwardsAndNotBackwards) {
  const auto gradients = [](const std::string& name, bool recompute,
                            bool autocast) {
    Tensors weights;
    std::vector<Stage> stages;
    for (int index = 0; index < 2; ++index) {
      const at::Tensor& w =
          weights.emplace_back(Random(absl::StrCat(index), {kWidth, kWidth})
                                   .to(at::kFloat)
                                   .set_requires_grad(true));
      stages.push_back(
          {.index = index,
           .forward =
               [w](const at::Tensor& x) { return at::linear(x, w).tanh(); },
           .recompute = recompute});
    }
    const auto executor = Must(Executor::Create(
        Must(LoadSchedule(name)), stages, {.loss = MeanSquaredError}));
    const Batch batch = {{Random("x", {2, kWidth}).to(at::kFloat)},
                         {Random("y", {2, kWidth}).to(at::kFloat)}};
    at::autocast::set_autocast_enabled(at::kCPU, autocast);
    if (name.starts_with("zb")) {
      EXPECT_OK(executor->Step(batch));
      at::autocast::set_autocast_enabled(at::kCPU, false);
    } else {
      const at::Tensor loss = MeanSquaredError(
          stages[1].forward(stages[0].forward(batch.inputs, {}), {})[0],
          batch.targets[0]);
      at::autocast::set_autocast_enabled(at::kCPU, false);
      loss.backward();
    }
    at::autocast::clear_cache();
    return at::cat({weights[0].grad(), weights[1].grad()});
  };
  const at::Tensor expected = gradients("interleaved:p=1,m=1,v=2", false, true);
  EXPECT_TRUE(Near(gradients("zb-v:p=1,m=1", false, true), expected, 0));
  EXPECT_TRUE(Near(gradients("zb-v:p=1,m=1", true, true), expected, 0));
  EXPECT_FALSE(Near(gradients("zb-v:p=1,m=1", false, false), expected, 1e-5));
}

TEST(RandomTest, ARecomputedForwardRepeatsItsDropoutWithoutASeed) {
  Scenario scenario = DefaultScenario("zb-v:p=3,m=4");
  scenario.build = [](StageBuilder& builder) {
    builder.stage.recompute = true;
    builder.stage.forward =
        [w = builder.Weight(), masks = std::map<int, at::Tensor>()](
            const at::Tensor& x, const StageContext& context) mutable {
          const at::Tensor mask = at::rand_like(x);
          EXPECT_EQ(static_cast<bool>(Near(mask, masks[context.microbatch], 0)),
                    context.recomputing);
          masks[context.microbatch] = mask;
          return x.matmul(w) * mask;
        };
  };
  EXPECT_THAT(RunPipelined(scenario, LocalCluster()).statuses,
              testing::Each(absl::OkStatus()));
  EXPECT_THAT(RunPipelined(scenario, SimCluster(3, 1)).statuses,
              testing::Each(absl::OkStatus()));
}

TEST(RandomTest,
     SeedsDifferByReplicaStepStageAndMicrobatchAndLeaveTheGeneratorAlone) {
  Scenario scenario = DefaultScenario("1f1b:p=2,m=2");
  scenario.replicas = 2;
  scenario.ops = ThreeSteps(4, 2);
  scenario.options.seed = 0;
  std::set<double> draws;  // Seeded forwards run one at a time.
  scenario.build = [&](StageBuilder& builder) {
    builder.stage.forward = [&, w = builder.Weight()](const at::Tensor& x) {
      draws.insert(at::rand({}, at::kDouble).item<double>());
      return x.matmul(w);
    };
  };
  const at::Tensor before =
      at::globalContext().defaultGenerator(at::kCPU).get_state();
  RunPipelined(scenario, LocalCluster());
  EXPECT_EQ(draws.size(), 2 * 3 * 2 * 2);
  EXPECT_TRUE(
      at::globalContext().defaultGenerator(at::kCPU).get_state().equal(before));
}

TEST(AcrossStagesTest, TiedWeightsAccumulateAndCountOnceInTheNorm) {
  for (const char* name : {"1f1b:p=3,m=2", "zb-v:p=2,m=2", "zb-v:p=1,m=2"}) {
    Scenario scenario = DefaultScenario(name);
    scenario.build = TiedEverywhere;
    scenario.ops[0].optimise = false;
    scenario.ops[1].options = {.loss_scale = 4, .max_grad_norm = 0.05};
    scenario.ops[2].options.max_grad_norm =
        std::numeric_limits<double>::infinity();
    ExpectMatch(scenario);
    EXPECT_TRUE(MatchesUnpipelined(scenario, GlooCluster()));
  }
}

TEST(AcrossStagesTest, CopiesStartFromTheEarliestStageOfTheFirstReplica) {
  Scenario scenario = DefaultScenario("zb-v:p=2,m=2");
  scenario.build = TiedEverywhere;
  const Outcome expected = RunUnpipelined(scenario);
  scenario.build = [](StageBuilder& builder) {
    TiedEverywhere(builder);
    builder.stage.tied["shared"].detach().add_(builder.index());
  };
  EXPECT_TRUE(Agree(RunPipelined(scenario, LocalCluster()), expected));
}

TEST(AcrossStagesTest, TheNormSpansShardGroupsAndCountsReplicatedWeightsOnce) {
  const Transports group = MakeLocalTransports(2);
  OnThreads(2, [&](int member) {
    const at::Tensor shard = at::ones({}, at::kDouble).set_requires_grad(true);
    const at::Tensor whole = at::ones({}, at::kDouble).set_requires_grad(true);
    const Stage stage = {0,
                         [&](const at::Tensor& x) {
                           return x * (shard * (member + 1) + whole * 2);
                         },
                         {shard, whole}};
    const auto executor = Must(
        Executor::Create(Must(LoadSchedule("1f1b:p=1,m=1")), {stage},
                         {.loss = [](const Tensors& out,
                                     const Tensors&) { return out[0].sum(); },
                          .shard_groups = {{group[member], {whole}}}}));
    const StepResult result = Must(
        executor->Step({{at::ones({1}, at::kDouble)}}, {.max_grad_norm = 1.5}));
    EXPECT_DOUBLE_EQ(result.grad_norm.item<double>(), std::sqrt(1 + 4 + 4));
    EXPECT_NEAR(whole.grad().item<double>(), 1.0, 1e-6);
  });
}

TEST(DataParallelTest, ReplicasAverageAndMaySkipWhileAccumulating) {
  for (const char* name :
       {"1f1b:p=2,m=2", "zb-v:p=2,m=3", "interleaved:p=1,m=2,v=2"}) {
    Scenario scenario = DefaultScenario(name);
    scenario.replicas = 2;
    scenario.options.share_loss = true;
    scenario.build = [](StageBuilder& builder) {
      TiedEverywhere(builder);
      builder.Weight("unused");
      builder.Weight("frozen").set_requires_grad(false);
    };
    scenario.ops = ThreeSteps(6, 2);
    scenario.ops[0].options.reduce_gradients = scenario.ops[0].optimise = false;
    scenario.ops[1].options.max_grad_norm = 0.1;
    scenario.ops.push_back({.batch = scenario.ops[0].batch, .evaluate = true});
    ExpectMatch(scenario);
    EXPECT_TRUE(MatchesUnpipelined(scenario, GlooCluster()));
  }
}

TEST(DataParallelTest, LargeSparseAndPartlyUsedGradientsAreAveraged) {
  const Transports replicas = MakeLocalTransports(2);
  OnThreads(2, [&](int replica) {
    const at::Tensor large =
        at::full({600, 600}, replica + 1.0).set_requires_grad(true);
    const at::Tensor table = at::ones({2, 3}).set_requires_grad(true);
    const at::Tensor expert = at::ones({}).set_requires_grad(true);
    const auto forward = [&](const at::Tensor& x) {
      const at::Tensor y =
          large.sum() * (replica + 1) +
          at::embedding(table, x, -1, false, /*sparse=*/true).sum();
      return replica == 1 ? y + expert : y;
    };
    const auto executor = Must(Executor::Create(
        Must(LoadSchedule("1f1b:p=1,m=1")),
        {{0, forward, {large, table, expert}}},
        {.loss = [](const Tensors& out, const Tensors&) { return out[0]; },
         .reduction = Reduction::kMean,
         .data_parallel = replicas[replica]}));
    EXPECT_EQ(large.max().item<float>(), 1);
    ASSERT_OK(executor->Step({{at::full({1}, replica, at::kLong)}}));
    EXPECT_TRUE(Near(large.grad(), at::full({600, 600}, 1.5)));
    EXPECT_TRUE(table.grad().is_sparse());
    EXPECT_TRUE(Near(table.grad().to_dense(), at::full({2, 3}, 0.5)));
    EXPECT_TRUE(Near(expert.grad(), at::full({}, 0.5)));
  });
}

TEST(CallbackTest, ShardingCallsTheTrainerBackInOrder) {
  std::vector<std::string> log;
  const auto note = [&](const std::string& what, int stage) {
    return [&log, what, stage] { log.push_back(absl::StrCat(what, stage)); };
  };
  Scenario scenario = {
      .schedule = Must(ParseSchedule("0F0,1F0,1I0,0I0,1W0,0W0")),
      .ops = ThreeSteps(2)};
  scenario.build = [&](StageBuilder& builder) {
    DenseStage(builder);
    const int stage = builder.index();
    builder.stage.unshard = note("unshard", stage);
    builder.stage.reshard = note("reshard", stage);
    builder.stage.reduce_grad = [=]() -> std::function<void()> {
      note("reduce", stage)();
      return note("join", stage);
    };
  };
  scenario.ops[1].options.reduce_gradients = false;
  scenario.ops[2].evaluate = true;
  std::vector<std::string> steps;
  scenario.on_result = [&](Executor&, int, const StepResult&) {
    steps.push_back(absl::StrJoin(std::exchange(log, {}), " "));
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario));
  EXPECT_THAT(
      steps,
      testing::ElementsAre(
          "unshard0 unshard1 reduce1 reshard1 reduce0 reshard0 join1 join0",
          "unshard0 unshard1 reshard1 reshard0",
          "unshard0 reshard0 unshard1 reshard1"));
}

TEST(CallbackTest, ATrainerCanTakeOverAnOverlappedPair) {
  Scenario scenario = DefaultScenario("dualpipe-v:p=2,m=6");
  std::atomic<int> pairs = 0;
  scenario.options.run_overlapped = [&](const OverlappedPair& pair) {
    pair.backward();
    pair.forward();
    ++pairs;
  };
  ExpectMatch(scenario);
  EXPECT_GT(pairs, 0);
  scenario.options.run_overlapped = [](const OverlappedPair& pair) {
    pair.forward();
  };
  EXPECT_THAT(RunPipelined(scenario, LocalCluster()).statuses,
              testing::Each(FailsWith("must call each half once")));
}

}  // namespace
}  // namespace pipeloom::test
