// Pipeline against the model left whole, and its checkpoints.

#include "pipeloom/pipeline/pipeline.h"

#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "examples/whole_model.h"
#include "pipeloom/pipeline/output_pieces.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom {
namespace {

namespace optim = torch::optim;
using test::FailsWith;
using test::Must;
using torch::nn::Sequential;
using Losses = std::vector<double>;

PipelineOptions Quick() {
  return {.microbatches = 4, .seconds = 0.05, .on_progress = nullptr};
}

// Each rank gets a model of its own, made before any thread draws a number.
template <typename Body>
void OnRanks(int count, double dropout, Body body) {
  std::vector<int> ranks(count);
  std::vector<Sequential> models;
  for (int rank = 0; rank < count; ++rank) {
    ranks[rank] = rank;
    models.push_back(MakeModel(dropout));
  }
  const test::Transports ends = test::LocalCluster().make_group(ranks);
  test::OnThreads(count, [&](int rank) { body(models[rank], ends[rank]); });
}

std::string NewFolder(const std::string& name) {
  std::string folder =
      absl::StrCat(testing::TempDir(), "pipeloom-", getpid(), "-", name);
  std::filesystem::remove_all(folder);
  return folder;
}

template <typename Optimizer>
Losses Train(Pipeline& pipeline, Optimizer& optimizer, int first, int last) {
  Losses losses;
  for (int step = first; step < last; ++step) {
    const StepResult result =
        Must(pipeline.Step(MakeBatch(step), {.max_grad_norm = 1.0}));
    losses.push_back(result.loss.item<double>());
    optimizer.step();
    optimizer.zero_grad();
    optim::OptimizerOptions& options = optimizer.param_groups()[0].options();
    options.set_lr(0.9 * options.get_lr());
  }
  return losses;
}

auto AreNear(const Losses& wanted) {
  return testing::Pointwise(testing::DoubleNear(1e-4), wanted);
}

Losses Unpipelined(int steps) {
  Sequential model = MakeModel();
  Tensors weights = model->parameters();
  weights.pop_back();
  optim::AdamW optimizer(weights, 0.01);
  Losses losses;
  for (int step = 0; step < steps; ++step) {
    const Batch batch = MakeBatch(step);
    const at::Tensor loss =
        Loss(model->forward(batch.inputs[0]), batch.targets[0]);
    loss.backward();
    torch::nn::utils::clip_grad_norm_(weights, 1.0);
    losses.push_back(loss.item<double>());
    optimizer.step();
    optimizer.zero_grad();
    optimizer.param_groups()[0].options().set_lr(0.01 *
                                                 std::pow(0.9, step + 1));
  }
  return losses;
}

TEST(PipelineTest, TiedModulesTrainAsTheyDoWhole) {
  const Losses wanted = Unpipelined(5);
  for (const int ranks : {1, 2, 3}) {
    OnRanks(ranks, 0, [&](const Sequential& model, const auto& transport) {
      const auto pipeline =
          Must(Pipeline::Create(model, MakeBatch(0), Loss, transport, Quick()));
      optim::AdamW optimizer(pipeline->parameters(), 0.01);
      EXPECT_THAT(Train(*pipeline, optimizer, 0, 5), AreNear(wanted));
      EXPECT_FALSE(pipeline->named_parameters().contains("5.weight"));
      EXPECT_THAT(Describe(pipeline->choice()),
                  testing::HasSubstr("The predicted step is"));
    });
  }
}

TEST(PipelineTest, LayersThatAreMadeOnDemandDrawWhatTheyWouldInTurn) {
  const Losses wanted = Unpipelined(3);
  at::manual_seed(0);
  const torch::nn::Embedding embedding(kWords, kWidth);
  const at::Generator& generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = generator.get_state();
  const auto make = [&](int layer) {
    if (layer == 0) return torch::nn::AnyModule(embedding);
    return layer < 5 ? torch::nn::AnyModule(std::make_shared<Block>(0))
                     : torch::nn::AnyModule(
                           std::make_shared<Head>(embedding->weight));
  };
  const auto pipeline =
      Must(Pipeline::Create(6, make, MakeBatch(0), Loss, nullptr, Quick()));
  EXPECT_TRUE(generator.get_state().equal(state));
  optim::AdamW optimizer(pipeline->parameters(), 0.01);
  EXPECT_THAT(Train(*pipeline, optimizer, 0, 3), AreNear(wanted));
}

TEST(PipelineTest, AnEvaluationHasNoDropout) {
  const double wanted = Unpipelined(1)[0];
  OnRanks(2, 0.5, [&](const Sequential& model, const auto& transport) {
    const auto pipeline =
        Must(Pipeline::Create(model, MakeBatch(0), Loss, transport, Quick()));
    const auto loss = [](const absl::StatusOr<StepResult>& result) {
      return Must(result).loss.item<double>();
    };
    EXPECT_NEAR(loss(pipeline->Evaluate(MakeBatch(0))), wanted, 1e-4);
    EXPECT_GT(std::abs(loss(pipeline->Step(MakeBatch(0))) - wanted), 1e-3);
  });
}

template <typename Optimizer, typename Options>
void CheckResuming(const Options& options) {
  const std::string folder = NewFolder("resume");
  Losses wanted;
  OnRanks(2, 0.3, [&](const Sequential& model, const auto& transport) {
    const auto pipeline =
        Must(Pipeline::Create(model, MakeBatch(0), Loss, transport, Quick()));
    Optimizer optimizer(pipeline->parameters(), options);
    Train(*pipeline, optimizer, 0, 3);
    for (const char* note : {"first", "again"})
      ASSERT_OK(pipeline->Save(folder, optimizer, {.note = note}));
    const Losses rest = Train(*pipeline, optimizer, 3, 6);
    if (transport->rank() == 0) wanted = rest;
  });
  OnRanks(3, 0.3, [&](const Sequential& model, const auto& transport) {
    PipelineOptions other = Quick();
    other.executor.seed = 77;
    other.schedule = Must(LoadSchedule("zb-v:p=3,m=4"));
    const auto pipeline =
        Must(Pipeline::Create(model, MakeBatch(0), Loss, transport, other));
    Optimizer optimizer(pipeline->parameters(), options);
    EXPECT_THAT(pipeline->Save(folder, optimizer), FailsWith("load it first"));
    const LoadedCheckpoint loaded = Must(pipeline->Load(folder, optimizer));
    EXPECT_EQ(loaded.step, 3);
    EXPECT_EQ(loaded.note, "again");
    EXPECT_THAT(Train(*pipeline, optimizer, 3, 6), AreNear(wanted));
    optim::LBFGS unknown(pipeline->parameters());
    EXPECT_THAT(pipeline->Save(folder, unknown), FailsWith("LBFGS"));
  });
  std::filesystem::remove_all(folder);
}

TEST(PipelineTest, ARunResumesOnOtherRanksWithTheSameRandomNumbers) {
  CheckResuming<optim::AdamW>(optim::AdamWOptions(0.01));
  CheckResuming<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true));
  CheckResuming<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9));
  CheckResuming<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1));
  CheckResuming<optim::RMSprop>(
      optim::RMSpropOptions(0.001).momentum(0.5).centered(true));
}

TEST(PipelineTest, AnOutputLayerInPiecesTrainsAndIsSavedAsTheWholeOne) {
  const Losses wanted = Unpipelined(8);
  const std::string folder = NewFolder("pieces");
  int step = 0;
  for (const int count : {3, 0, 7, 2}) {
    OnRanks(3, 0, [&](Sequential model, const auto& transport) {
      LossFunction loss = Loss;
      if (count > 0) {
        const OutputPieces pieces(model->parameters()[0], {}, count);
        Sequential cut(pieces.Embedding());
        for (int layer = 1; layer < 5; ++layer)
          cut->push_back(model->begin()[layer]);
        for (int piece = 0; piece < count; ++piece)
          cut->push_back(pieces.Layer(piece));
        model = cut;
        loss = pieces.Loss();
      }
      const auto pipeline =
          Must(Pipeline::Create(model, MakeBatch(0), loss, transport, Quick()));
      optim::AdamW optimizer(pipeline->parameters(), 0.01);
      if (step > 0) Must(pipeline->Load(folder, optimizer));
      EXPECT_THAT(Train(*pipeline, optimizer, step, step + 2),
                  AreNear({wanted[step], wanted[step + 1]}));
      ASSERT_OK(pipeline->Save(folder, optimizer));
    });
    step += 2;
  }
  std::filesystem::remove_all(folder);
}

TEST(PipelineTest, PiecesGiveTheCrossEntropyOfAnyReduction) {
  const Vocabulary vocabulary(11, 3);
  const at::Tensor hidden = at::randn({6, 4}, at::kDouble).requires_grad_();
  const at::Tensor weight = 30 * at::randn({11, 4}, at::kDouble);
  // A whole piece is masked.
  at::Tensor bias = at::randn({11}, at::kDouble);
  bias.narrow(0, 0, 3).fill_(-INFINITY);
  const at::Tensor labels = at::tensor({3, 10, 6, 7, 5, 5}, at::kLong);
  const auto score = [&](const at::Tensor& wanted) {
    at::Tensor scores;
    for (int piece = 0; piece < 3; ++piece) {
      scores = vocabulary.Score(piece, hidden, vocabulary.Rows(weight, piece),
                                vocabulary.Rows(bias, piece), wanted, scores);
    }
    return scores;
  };
  const auto gradient = [&](const at::Tensor& loss) {
    return torch::autograd::grad({loss.square().sum()}, {hidden})[0];
  };
  for (const int64_t reduction :
       {at::Reduction::None, at::Reduction::Mean, at::Reduction::Sum}) {
    const at::Tensor ours =
        vocabulary.CrossEntropy(score(labels), labels, reduction, 5);
    const at::Tensor whole = at::cross_entropy_loss(
        at::linear(hidden, weight, bias), labels, {}, reduction, 5);
    EXPECT_TRUE(ours.allclose(whole));
    EXPECT_TRUE(gradient(ours).allclose(gradient(whole)));
  }
  EXPECT_THROW(vocabulary.CrossEntropy(score(labels + 1), labels + 1),
               c10::Error);
}

TEST(PipelineTest, RefusalsReachAllRanksAndLeaveThemFitForAnotherTry) {
  OnRanks(2, 0, [&](const Sequential& model, const auto& transport) {
    const auto create = [&](const PipelineOptions& options) {
      return Pipeline::Create(model, MakeBatch(0), Loss, transport, options);
    };
    PipelineOptions options = Quick();
    options.memory = "1000B";
    EXPECT_THAT(create(options), FailsWith("the least that would do"));
    options = Quick();
    options.microbatches = transport->rank() == 1 ? 9 : 4;
    EXPECT_THAT(create(options), FailsWith("9"));

    const Choice choice = Must(create(Quick()))->choice();
    options = {.choice = Must(ParseChoice(Must(SerializeChoice(choice))))};
    EXPECT_EQ(Describe(Must(create(options))->choice()), Describe(choice));
    EXPECT_THAT(ParseChoice(R"({"format": "pipeloom.choice", "version": 2})"),
                FailsWith("version"));
  });
}

struct Fork : torch::nn::Module {
  Tensors forward(const at::Tensor& x, const at::Tensor& y) {
    return {x * weight, y};
  }
  at::Tensor weight = register_parameter("weight", at::full({}, 2.0));
};

struct Join : torch::nn::Module {
  at::Tensor forward(Tensors both) { return both[0] + both[1]; }
};

TEST(PipelineTest, SeveralTensorsPassBetweenLayers) {
  OnRanks(2, 0, [&](const Sequential&, const auto& transport) {
    const Sequential model(std::make_shared<Fork>(), std::make_shared<Join>());
    const Batch batch = {.inputs = {at::ones({4}), at::ones({4})},
                         .targets = {at::zeros({4})}};
    const auto mse = [](const at::Tensor& y, const at::Tensor& t) {
      return at::mse_loss(y, t);
    };
    const auto pipeline =
        Must(Pipeline::Create(model, batch, mse, transport, Quick()));
    const StepResult result = Must(pipeline->Step(batch));
    EXPECT_EQ(result.loss.item<double>(), 9);
    for (const at::Tensor& weight : pipeline->parameters())
      EXPECT_EQ(weight.grad().item<double>(), 6);
  });
}

TEST(PipelineTest, AModuleIsAStageWhoseWeightsAreKnown) {
  std::vector<Sequential> models;
  for (const int seed : {1, 2}) {
    at::manual_seed(seed);
    models.emplace_back(torch::nn::Linear(3, 3), torch::nn::Linear(3, 1));
  }
  const at::Tensor first = models[0]->parameters()[0].clone();
  const test::Transports ends = test::LocalCluster().make_group({0, 1});
  test::OnThreads(2, [&](int replica) {
    const auto executor = Must(Executor::Create(
        Must(LoadSchedule("1f1b:p=1,m=1")), {{.forward = models[replica]}},
        {.loss = [](const Tensors& y, const Tensors&) { return y[0].mean(); },
         .data_parallel = ends[replica]}));
    EXPECT_TRUE(models[replica]->parameters()[0].equal(first));
    ASSERT_OK(executor->Step({.inputs = {at::ones({2, 3})}}));
    EXPECT_EQ(models[replica]->parameters()[3].grad().item<double>(), 1);
  });
}

}  // namespace
}  // namespace pipeloom
