// Small models that have broken other pipeline runtimes. Each runs under three
// schedules, on two and three ranks, in-process and on the simulated
// accelerator, and is judged by its gradients over several steps.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/custom_function.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom::test {
namespace {

using ::testing::Each;

class FieldCases
    : public testing::TestWithParam<std::tuple<std::string, int, bool>> {
 protected:
  const std::string& name() const { return std::get<0>(GetParam()); }
  int ranks() const { return std::get<1>(GetParam()); }

  static std::string Source(const std::string& name, int ranks,
                            int microbatches) {
    return absl::StrCat(name, ":p=", ranks, ",m=", microbatches);
  }
  Scenario With(int microbatches) const {
    return DefaultScenario(Source(name(), ranks(), microbatches));
  }
  Scenario With(const std::function<void(StageBuilder&)>& build) const {
    Scenario scenario = With(4);
    scenario.build = build;
    return scenario;
  }

  Cluster ClusterFor(const Scenario& scenario) const {
    if (!std::get<2>(GetParam())) return LocalCluster();
    static int seed = 0;
    return SimCluster(scenario.schedule.num_ranks() * scenario.replicas,
                      ++seed);
  }
  Outcome Run(const Scenario& scenario) const {
    return RunPipelined(scenario, ClusterFor(scenario));
  }
  testing::AssertionResult Matches(const Scenario& scenario,
                                   double tolerance = 1e-10) const {
    return MatchesUnpipelined(scenario, ClusterFor(scenario), tolerance);
  }
};

INSTANTIATE_TEST_SUITE_P(
    All, FieldCases,
    testing::Combine(testing::Values("1f1b", "interleaved", "zb-v"),
                     testing::Values(2, 3), testing::Bool()),
    [](const auto& info) {
      return absl::StrCat(
          absl::StrReplaceAll(std::get<0>(info.param), {{"-", "_"}}), "_p",
          std::get<1>(info.param), std::get<2>(info.param) ? "_sim" : "_local");
    });

// Stages that hand on x and whatever `extra` makes of it, and mix the extras
// that they are given into x with `use`.
std::function<void(StageBuilder&)> WithExtras(
    const std::function<Tensors(const Tensors&)>& extra,
    const std::function<at::Tensor(const Tensors&)>& use) {
  return [=](StageBuilder& builder) {
    builder.stage.forward = [=, w = builder.Weight(), first = builder.first(),
                             last = builder.last()](Tensors in) {
      in[0] = (first ? in[0] : use(in)).matmul(w).tanh();
      Tensors out = last ? Tensors() : extra(in);
      out.insert(out.begin(), in[0]);
      return out;
    };
  };
}

// A token embedding on the first stage, which the last uses as its output
// layer.
void TiedEnds(StageBuilder& builder, bool frozen) {
  if (!builder.first() && !builder.last()) return DenseStage(builder);
  const at::Tensor table = builder.Tied("embedding").set_requires_grad(!frozen);
  builder.stage.forward = [table, adapter = builder.Weight(),
                           first = builder.first()](const at::Tensor& x) {
    return first ? at::embedding(table, x.argmax(-1)).matmul(adapter)
                 : at::linear(x.matmul(adapter), table);
  };
}

TEST_P(FieldCases, Case01GradientsAddUpOverSteps) {
  Scenario scenario = With(4);
  scenario.ops[0].optimise = scenario.ops[1].optimise = false;
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case02GradientsAddUpOverStepsOfDifferentLengths) {
  Scenario scenario = With(4);
  scenario.options.shapes = Shapes::kDynamic;
  scenario.ops = {{.batch = {RandomBatch("a", {4, 8})}, .optimise = false},
                  {.batch = {RandomBatch("b", {4, 12})}},
                  {.batch = {RandomBatch("c", {4, 5})}}};
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case03TheNumberOfMicrobatchesChangesNothing) {
  for (int microbatches : {1, 4, 16}) {
    Scenario scenario = With(microbatches);
    scenario.ops = ThreeSteps(16);
    EXPECT_TRUE(Matches(scenario));
  }
}

TEST_P(FieldCases, Case04UnevenMicrobatchesWeighEveryRowAlike) {
  Scenario scenario = With(3);
  scenario.ops = ThreeSteps(8);
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case05TooFewRowsIsAnErrorOnEveryRank) {
  Scenario scenario = With(3);
  scenario.ops = ThreeSteps(2);
  const Outcome outcome = Run(scenario);
  EXPECT_THAT(outcome.statuses,
              Each(FailsWith("2 rows, too few for 3 microbatches")));
}

TEST_P(FieldCases, Case06PerTokenLossDividesByAllTokens) {
  Scenario scenario = With(2);
  scenario.options.reduction = Reduction::kPerToken;
  scenario.options.loss = [](const Tensors& out, const Tensors& targets) {
    return ((out[0] - targets[0]).square().sum(-1) * targets[1]).sum();
  };
  for (int step = 0; step < 3; ++step) {
    Batch batch = RandomBatch(absl::StrCat(step), {2, 7});
    batch.targets.push_back(
        at::stack({at::arange(7) == step, at::arange(7) >= 0}));
    scenario.ops[step] = {.batch = {batch}, .options = {.token_count = 8}};
  }
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case07EveryMicrobatchHasItsOwnLength) {
  for (const Shapes shapes : {Shapes::kStatic, Shapes::kDynamic}) {
    for (const int count : {ranks(), 4}) {
      Scenario scenario = DefaultScenario(Source(name(), count, 8));
      scenario.options.shapes = shapes;
      for (int step = 0; step < 3; ++step) {
        std::vector<Batch> parts;
        parts.reserve(8);
        const int shift = shapes == Shapes::kDynamic ? step : 0;
        for (int index = 0; index < 8; ++index)
          parts.push_back(RandomBatch(absl::StrCat(step, index),
                                      {1, 1 + (index + shift) % 8}));
        scenario.ops[step] = {.microbatches = {parts}};
      }
      EXPECT_TRUE(Matches(scenario));
    }
  }
}

TEST_P(FieldCases, Case08EvaluationLeavesGradientsAlone) {
  Scenario scenario =
      With([](StageBuilder& builder) { TiedEnds(builder, false); });
  const Op evaluate = {.batch = {RandomBatch("validation", {12})},
                       .evaluate = true};
  scenario.ops[0].optimise = false;
  scenario.ops = {evaluate,        scenario.ops[0], evaluate,
                  scenario.ops[1], evaluate,        scenario.ops[2]};
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case09OnlyTheFloatOfAMixedBoundaryGetsAGradient) {
  Scenario scenario = With(WithExtras(
      [](const Tensors& in) {
        return Tensors{in[0].argmax(-1, true), in[0] > 0};
      },
      [](const Tensors& in) { return in[0] * in[2] + in[1]; }));
  std::atomic<int> checked = 0;
  scenario.on_start = [&](Executor& executor) {
    executor.hooks().AddPre([&](const HookEvent& event) {
      if (event.kind == HookKind::kMessage &&
          event.action.kind == ActionKind::kSendBackward) {
        EXPECT_TRUE(event.tensors[0].defined() && !event.tensors[1].defined() &&
                    !event.tensors[2].defined());
        ++checked;
      }
      return absl::OkStatus();
    });
  };
  EXPECT_TRUE(Matches(scenario));
  EXPECT_GT(checked, 0);
}

// Elementwise rounding to bf16 is the same however the batch is split, as long
// as the weight of a microbatch is a power of two.
TEST_P(FieldCases, Case10HalfPrecisionAroundAnInteger) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    builder.stage.forward = [w = builder.Weight(), first = builder.first(),
                             last = builder.last()](const Tensors& in) {
      const at::Tensor x =
          first ? in[0] : in[0].to(at::kDouble) * in[2].to(at::kDouble) + in[1];
      const at::Tensor y = x.matmul(w).tanh();
      return last ? Tensors{y}
                  : Tensors{y.to(at::kBFloat16), y.argmax(-1, true),
                            y.cos().to(at::kBFloat16)};
    };
  })));
}

TEST_P(FieldCases, Case11AFloatTableWithoutAGradient) {
  EXPECT_TRUE(Matches(With(WithExtras(
      [](const Tensors& in) {
        return Tensors{
            in.size() > 1 ? in[1] : at::arange(kWidth, in[0].options()).cos()};
      },
      [](const Tensors& in) {
        EXPECT_FALSE(in[1].requires_grad());
        return in[0] * in[1];
      }))));
}

TEST_P(FieldCases, Case12InputsThatAreIgnoredOrPassedOn) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    // "ignored" feeds only an input that nothing reads, and must get no
    // gradient.
    builder.stage.forward =
        [w = builder.Weight(), ignored = builder.Weight("ignored"),
         first = builder.first(), last = builder.last()](const Tensors& in) {
          const at::Tensor y = in[0].matmul(w).tanh();
          return last ? Tensors{y * in[2]}
                      : Tensors{y, y.matmul(ignored), first ? y.sin() : in[2]};
        };
  })));
}

TEST_P(FieldCases, Case13TransposedOutputsAndStrideZeroGradients) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    builder.stage.forward = [w = builder.Weight(), first = builder.first(),
                             last = builder.last()](const at::Tensor& in) {
      const at::Tensor y =
          (first ? in.matmul(w) : in.sum(0).unsqueeze(1) * w[0]).tanh();
      return last ? y : y.t();
    };
  })));
}

TEST_P(FieldCases, Case14OneLayerAppliedTwice) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    DenseStage(builder);
    builder.stage.forward = [once = builder.stage.forward](
                                const Tensors& in,
                                const StageContext& context) {
      return once(once(in, context), context);
    };
  })));
}

TEST_P(FieldCases, Case15AStageWithoutWeights) {
  EXPECT_TRUE(Matches(With([](StageBuilder& builder) {
    if (!builder.middle()) return DenseStage(builder);
    builder.stage.forward = [](const at::Tensor& x) { return x.relu(); };
  })));
}

TEST_P(FieldCases, Case16RecomputationHappensOnceNotOncePerWeight) {
  std::atomic<int> repeats = 0;
  const Scenario scenario = With([&](StageBuilder& builder) {
    Tensors weights;
    for (int layer = 0; layer < 6; ++layer)
      weights.push_back(builder.Weight(absl::StrCat(layer)));
    builder.stage.recompute = true;
    builder.stage.forward = [&repeats, weights](at::Tensor x,
                                                const StageContext& context) {
      repeats += context.recomputing ? 1 : 0;
      for (const at::Tensor& w : weights) x = x + x.matmul(w).tanh() * 0.3;
      return x;
    };
  });
  EXPECT_TRUE(Matches(scenario));
  EXPECT_EQ(repeats, 3 * 4 * scenario.schedule.num_stages());
}

TEST_P(FieldCases, Case17TiedWeightsStayIdentical) {
  const Scenario scenario =
      With([](StageBuilder& builder) { TiedEnds(builder, false); });
  const Outcome outcome = Run(scenario);
  EXPECT_TRUE(Agree(outcome, RunUnpipelined(scenario)));
  EXPECT_TRUE(Near(outcome.values.at("op 2, replica 0: 0.embedding"),
                   outcome.values.at(absl::StrCat(
                       "op 2, replica 0: ", scenario.schedule.num_stages() - 1,
                       ".embedding")),
                   0));
}

TEST_P(FieldCases, Case18AFrozenTiedWeightGetsNoGradient) {
  const Scenario scenario =
      With([](StageBuilder& builder) { TiedEnds(builder, true); });
  const Outcome outcome = Run(scenario);
  EXPECT_TRUE(Agree(outcome, RunUnpipelined(scenario)));
  EXPECT_FALSE(
      outcome.values.at("op 2, replica 0: 0.embedding.grad").defined());
}

TEST_P(FieldCases, Case19EveryStageGetsItsMicrobatchsMask) {
  Scenario scenario = With([](StageBuilder& builder) {
    builder.stage.forward = [w = builder.Weight()](
                                const at::Tensor& x,
                                const StageContext& context) {
      return (x * context.side("mask")).matmul(w).tanh();
    };
  });
  for (int step = 0; step < 3; ++step)
    scenario.ops[step].batch[0].side["mask"] =
        Random(absl::StrCat(step), {8, kWidth}) > -0.5;
  EXPECT_TRUE(Matches(scenario));
  scenario.ops[1].batch[0].side.clear();
  const Outcome outcome = Run(scenario);
  EXPECT_THAT(outcome.statuses,
              Each(FailsWith("microbatch 0): the batch given to this rank has "
                             "no side input \"mask\"")));
}

TEST_P(FieldCases, Case20OneOutputFeedsTwoStages) {
  Scenario scenario = DefaultScenario(
      Source(name(), name() == "1f1b" ? ranks() + 1 : ranks(), 4));
  scenario.schedule.skips = {{0, 2}};
  scenario.build = [](StageBuilder& builder) {
    if (builder.index() != 2) return DenseStage(builder);
    builder.stage.forward = [w = builder.Weight()](const Tensors& in) {
      return in.at(0).matmul(w) * in.at(1);
    };
  };
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case21TwoPipelinesOnAlternateRanks) {
  Scenario scenario = With(4);
  scenario.replicas = 2;
  scenario.data_parallel = false;
  scenario.ops = ThreeSteps(8, 2);
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case22LateSendsAndForwardsOutOfOrder) {
  for (const char* file :
       {"0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0RECV_B1,0B0,0B1\n"
        "1RECV_F0,1F0,1RECV_F1,1F1,1B0,1B1,1SEND_B0,1SEND_B1",
        "0F0,0F1,0B0,0B1\n1F1,1F0,1B0,1B1"}) {
    EXPECT_TRUE(
        Matches({.schedule = Must(ParseSchedule(file)), .ops = ThreeSteps(5)}));
  }
}

// Counts the forwards' outputs whose memory is still held, on each rank's
// thread.
class Activations {
 public:
  static void Build(StageBuilder& builder) {
    DenseStage(builder);
    builder.stage.forward = [dense = builder.stage.forward](
                                const Tensors& in,
                                const StageContext& context) {
      const Tensors out = dense(in, context);
      Seen().push_back(out[0].storage().getWeakStorageImpl());
      return out;
    };
  }
  static int Alive() {
    std::erase_if(Seen(),
                  [](const auto& storage) { return storage.expired(); });
    return static_cast<int>(Seen().size());
  }

 private:
  static std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>& Seen() {
    thread_local std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> seen;
    return seen;
  }
};

TEST_P(FieldCases, Case23KeptLossesKeepNoActivation) {
  Scenario scenario = With(Activations::Build);
  scenario.ops.resize(20, scenario.ops[0]);
  std::vector<std::vector<StepResult>> kept(ranks());
  scenario.on_result = [&](Executor& executor, int, const StepResult& result) {
    kept[executor.transport().rank()].push_back(result);
    EXPECT_EQ(Activations::Alive(), 0);
  };
  EXPECT_TRUE(Matches(scenario));
}

TEST_P(FieldCases, Case24LastOutputsDoNotPileUp) {
  const auto most_alive = [&](int microbatches, bool evaluate) {
    Scenario scenario = With(microbatches);
    for (Op& op : scenario.ops) op.evaluate = evaluate;
    int most = 0;
    scenario.build = [&](StageBuilder& builder) {
      (builder.last() ? Activations::Build : DenseStage)(builder);
    };
    scenario.options.loss = [&](const at::Tensor& output,
                                const at::Tensor& target) {
      most = std::max(most, Activations::Alive());
      return MeanSquaredError(output, target);
    };
    scenario.ops.resize(2);
    EXPECT_THAT(Run(scenario).statuses, Each(absl::OkStatus()));
    return most;
  };
  EXPECT_EQ(most_alive(64, false), most_alive(4, false));
  EXPECT_EQ(most_alive(64, true), 1);
}

TEST_P(FieldCases, Case25SeededDropoutIsTheSameUnderAnySchedule) {
  bool recompute = false;
  Scenario scenario = With([&](StageBuilder& builder) {
    builder.stage.recompute = recompute;
    builder.stage.forward = [w = builder.Weight()](const at::Tensor& x) {
      return at::dropout(x.matmul(w), 0.5, true).cos();
    };
  });
  scenario.options.seed = 7;
  const Outcome first = Run(scenario);
  scenario.schedule =
      Must(LoadSchedule(Source("gpipe", scenario.schedule.num_stages(), 4)));
  recompute = true;
  EXPECT_TRUE(Agree(Run(scenario), first));
  scenario.options.seed = 8;
  EXPECT_FALSE(Agree(Run(scenario), first));
}

void StartOneRankLate(const std::string& name, const Cluster& cluster) {
  Scenario scenario = DefaultScenario(name + ":p=4,m=8");
  // One is late for the handshake, and another for the first step.
  scenario.build = [](StageBuilder& builder) {
    if (builder.index() == 2)
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    DenseStage(builder);
  };
  scenario.on_start = [](Executor& executor) {
    if (executor.transport().rank() == 1)
      std::this_thread::sleep_for(std::chrono::seconds(2));
  };
  EXPECT_TRUE(MatchesUnpipelined(scenario, cluster));
}

// The case fixes its size, at two stages on each of four ranks.
TEST(FieldCasesOfOneSize, Case26OneRankStartsLate) {
  for (const char* name : {"interleaved", "zb-v"}) {
    StartOneRankLate(name, LocalCluster());
    StartOneRankLate(name, SimCluster(4, 0));
  }
}

// Returns a loss that has been worked out already, along with its gradient.
struct KnownGradient : torch::autograd::Function<KnownGradient> {
  // NOLINTBEGIN(performance-unnecessary-value-param): libtorch sets the
  // signatures.
  static at::Tensor forward(torch::autograd::AutogradContext* context,
                            at::Tensor /*hidden*/, at::Tensor loss,
                            at::Tensor gradient) {
    context->save_for_backward({gradient});
    return loss.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext* context,
                          Tensors incoming) {
    return {context->get_saved_variables()[0] * incoming[0], {}, {}};
  }
  // NOLINTEND(performance-unnecessary-value-param)
};

TEST_P(FieldCases, Case27ALossThatCallsBackwardItself) {
  Scenario scenario = With([](StageBuilder& builder) {
    if (!builder.last()) return DenseStage(builder);
    builder.stage.forward =
        [w = builder.Weight(), head = builder.Weight("head")](
            const at::Tensor& x) { return Tensors{x.matmul(w), head}; };
  });
  scenario.options.loss = [](const Tensors& out, const Tensors& targets) {
    return MeanSquaredError(out[0].matmul(out[1]), targets[0]);
  };
  const Outcome expected = RunUnpipelined(scenario);
  scenario.options.loss = [](const Tensors& out, const Tensors& targets,
                             const StageContext& context) {
    const at::Tensor hidden = out[0].detach().set_requires_grad(true);
    at::Tensor total = at::zeros({}, hidden.options());
    for (int row = 0; row < hidden.size(0); ++row) {
      const at::Tensor loss =
          MeanSquaredError(hidden[row].matmul(out[1]), targets[0][row]) /
          hidden.size(0);
      (loss * context.loss_weight).backward();
      total += loss.detach();
    }
    return KnownGradient::apply(out[0], total,
                                hidden.grad() / context.loss_weight);
  };
  EXPECT_TRUE(Agree(Run(scenario), expected));
}

}  // namespace
}  // namespace pipeloom::test
