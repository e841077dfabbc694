// Random small models, under random valid schedules, match the unpipelined
// model.

#include <gtest/gtest.h>
#include <torch/csrc/autograd/custom_function.h>

#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/verifier.h"
#include "tests/support/environment.h"
#include "tests/support/mutants.h"
#include "tests/support/status.h"
#include "tests/torch_support/scenario.h"

namespace pipeloom::test {
namespace {

// x times w, as one node that the backward cannot split.
struct OpaqueProduct : torch::autograd::Function<OpaqueProduct> {
  // NOLINTBEGIN(performance-unnecessary-value-param): libtorch sets the
  // signatures.
  static at::Tensor forward(torch::autograd::AutogradContext* context,
                            at::Tensor x, at::Tensor w) {
    context->save_for_backward({x, w});
    return x.matmul(w);
  }
  static Tensors backward(torch::autograd::AutogradContext* context,
                          Tensors incoming) {
    const Tensors saved = context->get_saved_variables();
    return {incoming[0].matmul(saved[1].t()),
            saved[0]
                .reshape({-1, kWidth})
                .t()
                .matmul(incoming[0].reshape({-1, kWidth}))};
  }
  // NOLINTEND(performance-unnecessary-value-param)
};

using Layer = std::function<at::Tensor(const at::Tensor&, const StageContext&)>;

// Every layer treats rows apart, so the split into microbatches changes
// nothing.
Layer RandomLayer(std::mt19937& random, StageBuilder& builder,
                  const std::string& name) {
  const unsigned kind = random() % 8;
  if (kind == 0)
    return [](const at::Tensor& x, const StageContext&) { return x.sin(); };
  if (kind == 1)
    return [](const at::Tensor& x, const StageContext& context) {
      return x * context.side("mask");
    };
  const at::Tensor w = builder.Weight(name).set_requires_grad(kind != 2);
  return [=](const at::Tensor& x, const StageContext&) {
    switch (kind) {
      case 3:
        return x.matmul(w).tanh().matmul(w.t());
      case 4:
        return OpaqueProduct::apply(x, w);
      case 5:
        return x + at::layer_norm(x + w[2], {kWidth}, w[0], w[1], 0.1);
      case 6: {
        const at::Tensor y = x.matmul(w * w[0]);
        if (y.requires_grad())
          y.register_hook([](const at::Tensor& gradient) {
            return gradient.defined() ? gradient * 0.5 : gradient;
          });
        return y;
      }
      default:
        return x.matmul(w).tanh();
    }
  };
}

// The first output is the activation; any others are odd company for it.
at::Tensor RandomExtra(unsigned kind, const Tensors& in, const at::Tensor& y) {
  switch (kind % 7) {
    case 0:
      return {};
    case 1:
      return y > 0;
    case 2:
      return y.detach().cos();
    case 3:
      return in.back();
    case 4:
      return y.sum(-1, true).expand_as(y);
    case 5:
      return y.transpose(0, -1).contiguous().transpose(0, -1);
    default:
      return y.narrow(-1, 0, 0);
  }
}

void RandomStage(int seed, bool tied, StageBuilder& builder) {
  std::mt19937 random(seed * 100 + builder.index());
  std::vector<Layer> layers;
  for (unsigned count = random() % 3; count > 0; --count)
    layers.push_back(RandomLayer(random, builder, absl::StrCat(count)));
  if (tied && (builder.first() || builder.last() || random() % 3 == 0)) {
    layers.emplace_back(
        [w = builder.Tied("tied")](const at::Tensor& x, const StageContext&) {
          return x.matmul(w);
        });
  }
  std::vector<unsigned> extras(builder.last() ? 0 : random() % 3);
  for (unsigned& kind : extras) kind = random();
  builder.stage.recompute = random() % 4 == 0;
  builder.stage.forward = [=, used = random(), in_place = random() % 4 == 0](
                              const Tensors& in, const StageContext& context) {
    at::Tensor y = in_place ? in[0].mul_(0.9) : in[0];
    for (int index = 1; index < in.size(); ++index) {
      const at::Tensor& extra = in[index];
      if (((used >> index) & 1) != 0 && extra.defined() && extra.numel() > 0)
        y = y + extra * 0.3;
    }
    for (const Layer& layer : layers) y = layer(y, context);
    // Nothing saves this result, so the next stage is free to edit it.
    Tensors out = {y * 0.8};
    for (unsigned kind : extras) out.push_back(RandomExtra(kind, in, y));
    return out;
  };
}

Op RandomOp(std::mt19937& random, const Scenario& scenario,
            const std::string& name, int64_t rows) {
  const int64_t length =
      scenario.options.shapes == Shapes::kDynamic ? 1 + random() % 3 : 2;
  Op op = {.evaluate = random() % 5 == 0, .optimise = random() % 3 != 0};
  for (int replica = 0; replica < scenario.replicas; ++replica) {
    Batch& batch = op.batch.emplace_back(
        RandomBatch(absl::StrCat(name, replica), {rows, length}));
    batch.side["mask"] =
        Random(absl::StrCat(name, replica, "mask"), {rows, length, 1}) > -1;
  }
  if (scenario.options.reduction == Reduction::kPerToken)
    op.options.token_count = 20;
  if (!op.evaluate && random() % 3 == 0) op.options.max_grad_norm = 0.2;
  op.options.loss_scale = random() % 2 == 0 ? 1.0 : 0.5;
  op.options.return_outputs = random() % 4 == 0;
  return op;
}

Scenario RandomScenario(int seed) {
  std::mt19937 random(seed);
  Scenario scenario = {.schedule =
                           RandomSchedule(random, {.forward_only = false})};
  const bool tied = scenario.schedule.num_stages() > 1 && random() % 2 == 0;
  scenario.build = [=](StageBuilder& builder) {
    RandomStage(seed, tied, builder);
  };
  scenario.replicas = random() % 4 == 0 ? 2 : 1;
  scenario.options.shapes =
      random() % 2 == 0 ? Shapes::kStatic : Shapes::kDynamic;
  scenario.options.share_loss = random() % 2 == 0;
  scenario.options.reduction = static_cast<Reduction>(random() % 4);
  if (scenario.options.reduction == Reduction::kSum ||
      scenario.options.reduction == Reduction::kPerToken) {
    scenario.options.loss = [](const at::Tensor& output,
                               const at::Tensor& target) {
      return (output - target).square().sum() * 0.02;
    };
  }
  const int64_t rows = scenario.schedule.num_microbatches + random() % 4;
  for (int step = 0; step < 4; ++step)
    scenario.ops.push_back(
        RandomOp(random, scenario, absl::StrCat(seed, "/", step), rows));
  return scenario;
}

TEST(RandomModelsTest, MatchInProcess) {
  for (int seed = 0; seed < Seeds(100); ++seed)
    ASSERT_TRUE(MatchesUnpipelined(RandomScenario(seed), LocalCluster(), 1e-9))
        << "seed " << seed;
}

TEST(RandomModelsTest, MatchOnTheSimulatedAccelerator) {
  for (int seed = 0; seed < Seeds(30); ++seed) {
    const Scenario scenario = RandomScenario(seed);
    const Cluster cluster =
        SimCluster(scenario.schedule.num_ranks() * scenario.replicas, seed);
    ASSERT_TRUE(MatchesUnpipelined(scenario, cluster, 1e-9)) << "seed " << seed;
  }
}

// What `validate` passes, runs.
TEST(MutantsTest, ThoseThatVerifyTrain) {
  int trained = 0;
  for (int seed = 0; trained < Seeds(60); ++seed) {
    const Schedule schedule = Mutant(seed, {.skips = false});
    if (!Verify(schedule).ok()) continue;
    const Scenario scenario = {
        .schedule = schedule, .ops = ThreeSteps(schedule.num_microbatches + 1)};
    const Cluster cluster = ++trained % 3 == 0
                                ? SimCluster(schedule.num_ranks(), seed)
                                : LocalCluster();
    ASSERT_TRUE(MatchesUnpipelined(scenario, cluster)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace pipeloom::test
