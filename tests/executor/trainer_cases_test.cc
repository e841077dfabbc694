// Weights, losses and quarrels as real trainers have them, from C++. Each runs
// under three schedules, in-process and on the simulated accelerator.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/utils/clip_grad.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cmath>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "pipeloom/ir/status_macros.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/sim_cluster.h"
#include "tests/torch_support/small_job.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom::test {
namespace {

using ::testing::Contains;
using ::testing::Each;

class TrainerCases
    : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  static std::string Source(int microbatches = 4) {
    return absl::StrCat(std::get<0>(GetParam()), ":p=2,m=", microbatches);
  }
  static Scenario With(const std::function<void(StageBuilder&)>& build,
                       int replicas = 1) {
    Scenario scenario = DefaultScenario(Source());
    scenario.build = build;
    scenario.replicas = replicas;
    scenario.ops = ThreeSteps(8, replicas);
    return scenario;
  }
  static Cluster ClusterOf(int ranks) {
    static int seed = 0;
    return std::get<1>(GetParam()) ? SimCluster(ranks, ++seed) : LocalCluster();
  }
  static Outcome Run(const Scenario& scenario) {
    return RunPipelined(scenario, ClusterOf(2 * scenario.replicas));
  }
  static testing::AssertionResult Matches(const Scenario& scenario) {
    return MatchesUnpipelined(scenario, ClusterOf(2 * scenario.replicas));
  }
  // Returns what `body` does on each of two ranks.
  static std::vector<absl::Status> OnRanks(
      const std::function<absl::Status(ExecutorOptions, int)>& body) {
    const Cluster cluster = ClusterOf(2);
    Transports ends = cluster.make_group({0, 1});
    std::vector<absl::Status> statuses(2);
    OnThreads(2, [&](int rank) {
      statuses[rank] = body({.transport = ends[rank]}, rank);
    });
    return statuses;
  }
};

INSTANTIATE_TEST_SUITE_P(
    All, TrainerCases,
    testing::Combine(testing::Values("1f1b", "interleaved", "zb-v"),
                     testing::Bool()),
    [](const auto& info) {
      return absl::StrCat(
          absl::StrReplaceAll(std::get<0>(info.param), {{"-", "_"}}),
          std::get<1>(info.param) ? "_sim" : "_local");
    });

void Clipped(Scenario& scenario) {
  for (Op& op : scenario.ops) op.options.max_grad_norm = 0.01;
}

void TiedAtTheEnds(StageBuilder& builder) {
  if (!builder.first() && !builder.last()) return DenseStage(builder);
  builder.stage.forward = [w = builder.Weight(),
                           ends = builder.Tied("ends")](const at::Tensor& x) {
    return x.matmul(ends).tanh().matmul(w);
  };
}

// Rows of 6 labels, of which those past `lengths` are padding.
Batch Padded(const std::string& name, const std::vector<int64_t>& lengths) {
  Batch batch = RandomBatch(name, {std::ssize(lengths), 6});
  batch.targets[0] = batch.targets[0].argmax(-1).masked_fill_(
      at::arange(6) >= at::tensor(lengths).unsqueeze(1), -100);
  return batch;
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& labels) {
  return at::cross_entropy_loss(logits.flatten(0, 1), labels.flatten());
}

TEST_P(TrainerCases, WeightsThatAreNotListedAreClippedAndAveraged) {
  Scenario scenario = With(
      [](StageBuilder& builder) {
        DenseStage(builder);
        builder.stage.parameters.clear();
      },
      /*replicas=*/2);
  Clipped(scenario);
  EXPECT_TRUE(Matches(scenario));
}

thread_local at::Tensor head;

TEST_P(TrainerCases, TheLossesOwnWeightIsClipped) {
  Scenario scenario = With([](StageBuilder& builder) {
    DenseStage(builder);
    if (!builder.last()) return;
    head = builder.Weight("head");
    builder.stage.parameters.pop_back();
  });
  scenario.options.loss = [](const at::Tensor& y, const at::Tensor& target) {
    return MeanSquaredError(y.matmul(head), target);
  };
  Clipped(scenario);
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(TrainerCases, ClippingByOneRanksNormIsRefused) {
  const auto train = [](ExecutorOptions options, int /*rank*/) -> absl::Status {
    SmallRank rank("zb-v:p=2,m=4", std::move(options));
    PIPELOOM_RETURN_IF_ERROR(rank.Steps(1));
    Tensors weights;
    for (const auto& [stage, own] : rank.weights) weights.push_back(own[0]);
    torch::nn::utils::clip_grad_norm_(weights, 1e9);
    return rank.Steps(1);
  };
  EXPECT_THAT(OnRanks(train),
              Each(FailsWith("from this rank's gradients alone")));
}

TEST_P(TrainerCases, AForgottenTieIsRefused) {
  EXPECT_THAT(Run(With([](StageBuilder& builder) {
                TiedAtTheEnds(builder);
                for (const auto& entry : std::exchange(builder.stage.tied, {}))
                  builder.stage.parameters.push_back(entry.second);
              })).statuses,
              Each(FailsWith("weight 1 of stage 0 and weight 1 of stage")));
}

TEST_P(TrainerCases, RowsThatActOnEachOtherAreRefusedUnlessAllowed) {
  Scenario scenario = With([](StageBuilder& builder) {
    if (!builder.last()) return DenseStage(builder);
    builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
      return (x - x.mean(0)).matmul(w);
    };
  });
  EXPECT_THAT(Run(scenario).statuses,
              Each(FailsWith("mean works across them")));
  scenario.options.check_rows = false;
  for (const absl::Status& status : Run(scenario).statuses) EXPECT_OK(status);
}

TEST_P(TrainerCases, AHookThatNormalisesAnActivationsGradientIsRefused) {
  EXPECT_THAT(
      Run(With([](StageBuilder& builder) {
        if (!builder.last()) return DenseStage(builder);
        builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
          const at::Tensor y = x.matmul(w);
          y.register_hook([](const at::Tensor& g) { return g / g.norm(); });
          return y.tanh();
        };
      })).statuses,
      Each(FailsWith("in the backward")));
}

TEST_P(TrainerCases, AHookThatClipsAWeightsGradientIsRefused) {
  EXPECT_THAT(Run(With([](StageBuilder& builder) {
                DenseStage(builder);
                if (!builder.last()) return;
                builder.stage.parameters[0].register_hook(
                    [](const at::Tensor& g) { return g.clamp(-1, 1); });
              })).statuses,
              Each(FailsWith("through clamp")));
}

thread_local at::Tensor first_copy;

TEST_P(TrainerCases, TiedCopiesThatPartWaysAreNoticed) {
  for (const bool freezes : {false, true}) {
    Scenario scenario = With([](StageBuilder& builder) {
      TiedAtTheEnds(builder);
      if (builder.first()) first_copy = builder.stage.tied["ends"];
    });
    scenario.on_result = [&](Executor&, int op, const StepResult&) {
      if (op != 0 || !first_copy.defined()) return;
      const at::Tensor own = std::exchange(first_copy, {});
      freezes ? own.set_requires_grad(false) : own.detach().mul_(0.999);
    };
    EXPECT_THAT(Run(scenario).statuses,
                Contains(FailsWith("tied weight \"ends\"")));
  }
}

TEST_P(TrainerCases, GradientsLiveWhereTheTrainerSays) {
  for (const absl::Status& status : OnRanks([](ExecutorOptions options, int) {
         std::map<const void*, at::Tensor> homes;
         options.gradient_of = [&](const at::Tensor& weight) {
           at::Tensor& home = homes[weight.unsafeGetTensorImpl()];
           if (!home.defined()) home = at::zeros_like(weight, at::kDouble);
           return home;
         };
         SmallRank job(Source(), options);
         const StepResult result =
             Must(job.executor().Step(job.batch, {.max_grad_norm = 1}));
         // Each of 4 elements of each weight gets 1 from each of 4 rows.
         const double norm = 8 * std::sqrt(2 * job.weights.size());
         EXPECT_NEAR(result.grad_norm.item<double>(), norm, 1e-9);
         for (const auto& [stage, weights] : job.weights) {
           EXPECT_FALSE(weights[0].grad().defined());
           EXPECT_NEAR(options.gradient_of(weights[0])[0].item<double>(),
                       4 / norm, 1e-6);
         }
         return job.executor().Synchronize();
       })) {
    EXPECT_OK(status);
  }
}

TEST_P(TrainerCases, ShortGradientsAreSummedWithoutLoss) {
  EXPECT_THAT(OnRanks([](const ExecutorOptions& options, int) {
                SmallRank job(Source(300), options);
                for (const auto& entry : job.weights)
                  entry.second[0].set_data(entry.second[0].to(at::kBFloat16));
                const absl::Status status = job.Steps(1);
                // One by one, a sum of ones stops at 256.
                for (const auto& entry : job.weights)
                  EXPECT_EQ(entry.second[0].grad()[0].item<double>(), 300);
                EXPECT_EQ(job.executor().gradient_sum_bytes(),
                          16 * job.weights.size());
                return status;
              }),
              Each(absl::OkStatus()));
}

TEST_P(TrainerCases, ABranchHasAGradientOnlyInTheStepsThatUseIt) {
  for (const int used_in : {0, 1}) {
    EXPECT_TRUE(Matches(With([&](StageBuilder& builder) {
      builder.stage.forward =
          [used_in, w = builder.Weight(), branch = builder.Weight("branch"),
           last = builder.last()](const Tensors& in,
                                  const StageContext& context) {
            const bool uses = in.size() > 1 && context.step == used_in;
            const at::Tensor y = (uses ? in[0] + in[1] : in[0]).matmul(w);
            return last ? Tensors{y} : Tensors{y.tanh(), y.matmul(branch)};
          };
    })));
  }
}

TEST_P(TrainerCases, PaddedLabelsOnUnevenReplicasWeighAlike) {
  Scenario whole = With(DenseStage);
  whole.options.loss = CrossEntropy;
  whole.options.share_loss = true;
  Scenario split = whole;
  split.replicas = 2;
  for (int step = 0; step < 3; ++step) {
    const Batch batch = Padded(absl::StrCat(step),
                               {6, 6, 5, 3, 2, 2, 1, 1, 0, 4, step, 1, 2, 6});
    whole.ops[step].batch = {batch};
    split.ops[step].batch.clear();
    for (const auto& [from, to] : {std::pair(0, 8), std::pair(8, 14)}) {
      split.ops[step].batch.push_back({{batch.inputs[0].slice(0, from, to)},
                                       {batch.targets[0].slice(0, from, to)}});
    }
  }
  EXPECT_TRUE(Matches(whole));
  Outcome actual = Run(split);
  std::erase_if(actual.values, [](const auto& entry) {
    return entry.first.find("replica 1") != std::string::npos;
  });
  EXPECT_TRUE(Agree(actual, RunUnpipelined(whole)));
}

TEST_P(TrainerCases, ASumIsTakenForOneAndAnUnclearLossIsRefused) {
  Scenario scenario = With(DenseStage);
  scenario.options.loss = [](const at::Tensor& y, const at::Tensor& target) {
    return at::mse_loss(y, target, at::Reduction::Sum);
  };
  EXPECT_TRUE(Matches(scenario));
  scenario.options.loss = [](const at::Tensor& y, const at::Tensor& target) {
    return at::mse_loss(y, target).sqrt();
  };
  EXPECT_THAT(Run(scenario).statuses, Each(FailsWith("Set `reduction`")));
}

// The second step's counts stay on the device, if there is one.
TEST_P(TrainerCases, ALossThatLaterDividesByOtherThingsIsRefused) {
  Scenario scenario = With(DenseStage);
  scenario.options.loss = [](const Tensors& out, const Tensors& targets,
                             const StageContext& context) {
    return CrossEntropy(
        out[0], context.step == 0 ? targets[0] : targets[0].clamp_min(0));
  };
  for (Op& op : scenario.ops)
    op.batch = {Padded("a", {6, 6, 5, 3, 2, 2, 1, 1})};
  EXPECT_THAT(Run(scenario).statuses,
              Contains(FailsWith("would be in proportion")));
}

TEST_P(TrainerCases, ABatchWithNoTokensAddsNothing) {
  EXPECT_THAT(OnRanks([](ExecutorOptions options, int) {
                options.reduction = Reduction::kPerToken;
                SmallRank job(Source(), options);
                EXPECT_OK(job.executor().Step(job.batch, {.token_count = 0}));
                EXPECT_OK(job.executor().Step(job.batch, {.token_count = 2}));
                for (const auto& entry : job.weights)
                  EXPECT_EQ(entry.second[0].grad()[0].item<double>(), 2);
                return job.executor().Synchronize();
              }),
              Each(absl::OkStatus()));
}

TEST_P(TrainerCases, EveryStageKnowsItsWeightAndAddsLossesAndMetrics) {
  EXPECT_THAT(
      OnRanks([](ExecutorOptions options, int rank) {
        options.reduction = Reduction::kMean;
        options.share_loss = true;
        SmallRank job(
            Source(), options, [](at::Tensor y, const StageContext& context) {
              EXPECT_EQ(context.loss_weight, 8.0 / 4 / 2);
              if (context.stage == 0) context.AddLoss(3 * y.sum());
              context.Report("rows", at::ones({}), MetricReduction::kSum);
              return y;
            });
        const bool is_last = job.weights.contains(2 * job.weights.size() - 1);
        const StepResult result = Must(job.executor().Step(
            job.batch, {.loss_scale = is_last ? 8.0 : 1.0, .weight = 0.5}));
        EXPECT_EQ(result.loss.item<double>(), 4 + 12);
        EXPECT_EQ(result.metrics.at("rows").item<double>(),
                  8 * job.weights.size());
        EXPECT_EQ(job.weights[rank][0].grad()[0].item<double>(),
                  rank == 0 ? 16 : 4);
        return job.executor().Synchronize();
      }),
      Each(absl::OkStatus()));
}

TEST_P(TrainerCases, AnOverflowOnOneRankReachesAll) {
  EXPECT_THAT(
      OnRanks([](const ExecutorOptions& options, int rank) {
        SmallRank job(Source(), options);
        if (rank == 0) {
          job.weights[0][0].register_hook(
              [](const at::Tensor& gradient) { return gradient / 0; });
        }
        EXPECT_OK(job.executor().Step(job.batch, {.loss_scale = 64}));
        EXPECT_TRUE(job.weights[rank][0].grad().isnan().all().item<bool>());
        return job.executor().Synchronize();
      }),
      Each(absl::OkStatus()));
}

TEST_P(TrainerCases, StagesDrawApartAndComputeSideBySide) {
  std::mutex mutex;
  std::set<double> draws;
  std::atomic<int> inside = 0;
  EXPECT_THAT(
      OnRanks([&](const ExecutorOptions& options, int) {
        SmallRank job(
            Source(), options, [&](at::Tensor y, const StageContext& context) {
              // These two can only meet if neither excludes the other.
              if (context.step == 0 && y.is_cpu() &&
                  context.stage + context.microbatch == 1) {
                ++inside;
                for (int i = 0; i < 5000 && inside < 2; ++i)
                  std::this_thread::sleep_for(std::chrono::milliseconds(1));
                EXPECT_EQ(inside, 2);
              }
              const double draw =
                  at::rand({}, y.options().dtype(at::kDouble)).item<double>();
              const std::lock_guard lock(mutex);
              EXPECT_TRUE(draws.insert(draw).second);
              return y;
            });
        at::Generator generator =
            at::globalContext().defaultGenerator(job.batch.inputs[0].device());
        if (!generator.device().is_cpu()) generator.set_current_seed(0);
        return job.Steps(2);
      }),
      Each(absl::OkStatus()));
  EXPECT_EQ(inside, std::get<1>(GetParam()) ? 0 : 2);
}

struct DoublesInPlace : torch::autograd::Function<DoublesInPlace> {
  // NOLINTBEGIN(performance-unnecessary-value-param): libtorch sets the
  // signatures.
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                            at::Tensor x) {
    return 2 * x;
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/,
                          Tensors incoming) {
    return {incoming[0].mul_(2)};
  }
  // NOLINTEND(performance-unnecessary-value-param)
};

TEST_P(TrainerCases, ABackwardEditsItsGradientInPlace) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    builder.stage.forward = [a = builder.Weight("a"),
                             b = builder.Weight("b")](const at::Tensor& x) {
      const at::Tensor doubled = DoublesInPlace::apply(x.mm(b));
      return (doubled + x.mm(a)).tanh();
    };
  })));
}

TEST_P(TrainerCases, RecomputationLeavesBuffersAloneOrIsRefused) {
  bool recompute = false;
  bool listed = true;
  Scenario scenario = With([&](StageBuilder& builder) {
    const at::Tensor calls = at::zeros({}, at::kDouble).to(builder.device());
    builder.weights[absl::StrCat(builder.index(), ".calls")] = calls;
    builder.stage.recompute = recompute;
    if (listed) builder.stage.buffers = {calls};
    builder.stage.forward = [calls, w = builder.Weight()](const at::Tensor& x) {
      return x.matmul(w).tanh() + calls.add_(1);
    };
  });
  EXPECT_THAT(Run(scenario).statuses, Contains(FailsWith("counts its calls")));
  scenario.options.check_rows = false;
  const Outcome expected = Run(scenario);
  recompute = true;
  EXPECT_TRUE(Agree(Run(scenario), expected));
  listed = false;
  EXPECT_THAT(Run(scenario).statuses,
              Contains(FailsWith("gave other outputs")));
}

TEST_P(TrainerCases, RanksThatDisagreeAreToldBothSides) {
  const auto quarrel =
      [](const std::function<absl::Status(SmallRank&, SmallRank&, int)>& call) {
        return OnRanks([&](const ExecutorOptions& options, int rank) {
          SmallRank one(Source(), options);
          SmallRank other(Source(), options);
          return call(one, other, rank);
        });
      };
  EXPECT_THAT(
      quarrel([](SmallRank& one, SmallRank& other, int rank) {
        return (rank == 0 ? one : other).Steps(1);
      }),
      Each(FailsWith("rank 0 has executor 1, and rank 1 has executor 2")));
  EXPECT_THAT(quarrel([](SmallRank& job, SmallRank&, int rank) {
                if (rank != 0) return job.Steps(1);
                // A rank that only sends may hear of it in its next call.
                absl::Status status =
                    job.executor().Evaluate(job.batch).status();
                status.Update(job.Steps(1));
                return status;
              }),
              Each(FailsWith("rank 0 has evaluate, and rank 1 has step")));
  EXPECT_THAT(quarrel([](SmallRank& job, SmallRank&, int rank) {
                return job.executor()
                    .Step(job.batch, {.max_grad_norm = rank == 0 ? 1 : 0.1})
                    .status();
              }),
              Each(FailsWith("rank 0 has 1, and rank 1 has 0.1")));
}

TEST_P(TrainerCases, TheInputHasAGraphOfItsOwn) {
  EXPECT_THAT(OnRanks([](const ExecutorOptions& options, int rank) {
                SmallRank job(Source(), options);
                const at::Tensor encoder =
                    at::ones_like(job.batch.inputs[0]).requires_grad_();
                job.batch.inputs[0] = encoder.square();
                const absl::Status status = job.Steps(1);
                if (rank == 0) {
                  EXPECT_EQ(encoder.grad().min().item<double>(), 2);
                }
                return status;
              }),
              Each(absl::OkStatus()));
}

TEST_P(TrainerCases, EvaluationsOfAnySizeAndASideInputOfOneRow) {
  Scenario scenario = With([](StageBuilder& builder) {
    builder.stage.forward = [w = builder.Weight()](
                                const at::Tensor& x,
                                const StageContext& context) {
      return (x + context.side("positions")).matmul(w).tanh();
    };
  });
  for (const int rows : {16, 12, 3})
    scenario.ops.push_back(
        {.batch = {RandomBatch("e", {rows})}, .evaluate = true});
  for (Op& op : scenario.ops)
    op.batch[0].side["positions"] = Random("positions", {1, kWidth});
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(TrainerCases, OneOutputBufferAndAPermutedLayout) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    if (builder.first()) {
      builder.stage.forward =
          [buffer = at::empty({0}, at::kDouble).to(builder.device())](
              const at::Tensor& x) {
            return buffer.resize_({kWidth, x.size(0)}).copy_(x.t()).t();
          };
      return;
    }
    builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
      return w.matmul(x.t().view(-1).view({kWidth, -1})).tanh().t();
    };
  })));
}

TEST(ForkTest, AChildDropsTheExecutorAndTheParentTrainsOn) {
  SmallRank job("zb-v:p=1,m=2",
                {.transport = LocalCluster().make_group({0})[0]});
  EXPECT_OK(job.executor().Evaluate(job.batch));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = !job.Steps(1).ok();
    job.created = absl::CancelledError();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_OK(job.Steps(1));
}

TEST(HostWaitTest, LabelsAreCountedAndCheckedWithoutOne) {
  sim::Machine machine({.devices = 4});
  const Cluster cluster = ClusterOn(machine);
  const std::array pipelines = {cluster.make_group({0, 1}),
                                cluster.make_group({2, 3})};
  const std::array twins = {cluster.make_group({0, 2}),
                            cluster.make_group({1, 3})};
  std::vector<int64_t> waits;
  std::barrier meeting(
      4, [&]() noexcept { waits.push_back(machine.report().host_waits); });
  OnThreads(4, [&](int global) {
    const int rank = global % 2;
    const c10::Device device = machine.device(global);
    StageBuilder builder(rank, 2, device, nullptr);
    TiedAtTheEnds(builder);
    builder.stage.recompute = true;
    const auto executor = Must(
        Executor::Create(Must(LoadSchedule("1f1b:p=2,m=4")), {builder.stage},
                         {.loss = CrossEntropy,
                          .transport = pipelines[global / 2][rank],
                          .measure_costs = false,
                          .share_loss = true,
                          .data_parallel = twins[rank][global / 2]}));
    const Batch host = Padded("a", {6, 5, 1, global / 2});
    const Batch batch = {{host.inputs[0].to(device)},
                         {host.targets[0].to(device)}};
    for (int step = 0; step < 4; ++step) {
      EXPECT_OK(executor->Step(batch, {.loss_scale = 2, .max_grad_norm = 1}));
      meeting.arrive_and_wait();
    }
    EXPECT_OK(executor->Synchronize());
  });
  EXPECT_THAT(waits, Each(waits[0]));
  EXPECT_OK(machine.Check());
}

}  // namespace
}  // namespace pipeloom::test
