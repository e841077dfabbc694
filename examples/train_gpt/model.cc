#include "examples/train_gpt/model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace gpt {
namespace {

using at::Tensor;
using pipeloom::Tensors;
using pipeloom::Vocabulary;
using Function = std::function<Tensor(const Tensor&)>;

constexpr double kInitialDeviation = 0.02;
constexpr int kWarmUpSteps = 10;
constexpr double kWeightDecay = 0.01;

// Makes the parts of one layer, and lists their weights in it.
class Builder {
 public:
  Builder(const ModelFlags& flags, c10::Device device, int index,
          torch::nn::Module& layer)
      : flags_(flags), device_(device), index_(index), layer_(layer) {}

  // Drawn on the CPU, so that every device starts from the same values.
  Tensor Matrix(const std::string& name, int64_t rows, int64_t columns,
                double deviation = kInitialDeviation) {
    std::vector<uint64_t> key = {flags_.seed, flags_.seed >> 32,
                                 static_cast<uint64_t>(index_)};
    key.insert(key.end(), name.begin(), name.end());
    std::seed_seq sequence(key.begin(), key.end());
    const at::Generator generator =
        at::detail::createCPUGenerator(std::mt19937(sequence)());
    return Add(name, at::randn({rows, columns}, generator) * deviation);
  }

  Function Linear(const std::string& name, int64_t in, int64_t out,
                  double deviation = kInitialDeviation) {
    const Tensor weight = Matrix(name + ".weight", out, in, deviation);
    const Tensor bias = Add(name + ".bias", at::zeros({out}));
    return [=](const Tensor& x) { return at::linear(x, weight, bias); };
  }

  Function Norm(const std::string& name) {
    const Tensor weight = Add(name + ".weight", at::ones({flags_.width}));
    const Tensor bias = Add(name + ".bias", at::zeros({flags_.width}));
    return [=](const Tensor& x) {
      return at::layer_norm(x, weight.sizes(), weight, bias);
    };
  }

  // A dot in the name makes a submodule.
  Tensor Share(const std::string& name, const Tensor& weight) {
    const size_t dot = name.find('.');
    if (dot == std::string::npos)
      return layer_.register_parameter(name, weight);
    const std::string part = name.substr(0, dot);
    if (!layer_.named_children().contains(part))
      layer_.register_module(part, std::make_shared<torch::nn::Module>());
    return layer_.named_children()[part]->register_parameter(
        name.substr(dot + 1), weight);
  }

 private:
  Tensor Add(const std::string& name, const Tensor& initial) {
    return Share(
        name, initial.to(device_, flags_.float64 ? at::kDouble : at::kFloat));
  }

  const ModelFlags& flags_;
  c10::Device device_;
  int index_;
  torch::nn::Module& layer_;
};

Function Embedding(const ModelFlags& flags, Builder& builder,
                   const Tensors& tokens) {
  const Vocabulary vocabulary(flags.vocabulary,
                              static_cast<int>(tokens.size()));
  for (int piece = 0; piece < tokens.size(); ++piece) {
    builder.Share(
        tokens.size() > 1 ? vocabulary.NameOf("tokens", piece) : "tokens",
        tokens[piece]);
  }
  const Tensor positions =
      builder.Matrix("positions", flags.context, flags.width);
  return
      [=](const Tensor& x) { return vocabulary.Embed(x, tokens) + positions; };
}

Function Block(const ModelFlags& flags, Builder& builder) {
  const int64_t width = flags.width;
  const int64_t heads = flags.heads;
  // Keeps the variance of the residual stream independent of the depth.
  const double residual = kInitialDeviation / std::sqrt(2.0 * flags.blocks);
  const Function attention_norm = builder.Norm("attention_norm");
  const Function qkv = builder.Linear("qkv", width, 3 * width);
  const Function mix = builder.Linear("mix", width, width, residual);
  const Function mlp_norm = builder.Norm("mlp_norm");
  const Function up = builder.Linear("up", width, 4 * width);
  const Function down = builder.Linear("down", 4 * width, width, residual);
  return [=](const Tensor& x) {
    const std::vector<Tensor> parts =
        qkv(attention_norm(x))
            .view({x.size(0), x.size(1), 3 * heads, width / heads})
            .transpose(1, 2)
            .chunk(3, /*dim=*/1);
    const Tensor attended = at::scaled_dot_product_attention(
        parts[0], parts[1], parts[2], /*attn_mask=*/{}, /*dropout_p=*/0,
        /*is_causal=*/true);
    const Tensor y = x + mix(attended.transpose(1, 2).reshape(x.sizes()));
    return y + down(at::gelu(up(mlp_norm(y))));
  };
}

Function Output(const ModelFlags& flags, Builder& builder,
                const Tensor& tokens) {
  const Tensor weight =
      flags.untied ? builder.Matrix("output", flags.vocabulary, flags.width)
                   : builder.Share("tokens", tokens);
  const Function norm = builder.Norm("norm");
  return [=](const Tensor& x) { return at::linear(norm(x), weight); };
}

// Takes the hidden state and the scores so far, and hands them on.
std::function<Tensors(const Tensor&, const Tensor&)> Piece(
    const Vocabulary& vocabulary, int piece, const Tensor& weight) {
  return [=](const Tensor& hidden, const Tensor& earlier) {
    const Tensor& labels = pipeloom::CurrentStageContext()->batch->targets[0];
    const Tensor scores =
        vocabulary.Score(piece, hidden, weight, {}, labels, earlier);
    return piece + 1 < vocabulary.pieces() ? Tensors{hidden, scores}
                                           : Tensors{scores};
  };
}

// By the work of each layer, in blocks.
pipeloom::LayerSplit SplitWithPieces(const ModelFlags& flags, int stages) {
  const double piece =
      flags.vocabulary / (12.0 * flags.width * flags.output_pieces);
  pipeloom::LayerSplit split;
  for (int stage = 1; stage <= stages; ++stage) {
    const double done =
        (flags.blocks + piece * flags.output_pieces) * stage / stages;
    const double layers = std::min<double>(done, flags.blocks) +
                          std::max(0.0, done - flags.blocks) / piece;
    split.stages.push_back(
        {split.num_layers(), 1 + static_cast<int>(std::lround(layers))});
  }
  return split;
}

}  // namespace

Model::Model(const ModelFlags& flags, c10::Device device)
    : flags_(flags),
      device_(device),
      vocabulary_(flags.vocabulary, flags.output_pieces) {
  Layer scratch;
  const Tensor tokens = Builder(flags, device, 0, scratch)
                            .Matrix("tokens", flags.vocabulary, flags.width);
  if (flags.untied || flags.output_pieces == 1) tokens_ = {tokens};
  for (int piece = 0; !flags.untied && tokens_.size() < flags.output_pieces;
       ++piece)
    tokens_.push_back(vocabulary_.Rows(tokens, piece));
}

std::shared_ptr<Layer> Model::MakeLayer(int index) const {
  auto layer = std::make_shared<Layer>();
  Builder builder(flags_, device_, index, *layer);
  layer->function = index == 0 ? Embedding(flags_, builder, tokens_)
                    : index <= flags_.blocks
                        ? Block(flags_, builder)
                        : Output(flags_, builder, tokens_[0]);
  return layer;
}

template <typename Result>
Result Model::Make(int index) const {
  const int output = flags_.blocks + 1, piece = index - output;
  if (piece < 0 || flags_.output_pieces == 1) return Result(MakeLayer(index));
  Layer scratch;
  const Tensor weight =
      flags_.untied ? vocabulary_.Rows(Builder(flags_, device_, output, scratch)
                                           .Matrix("output", flags_.vocabulary,
                                                   flags_.width),
                                       piece)
                    : tokens_[piece];
  const std::string name =
      vocabulary_.NameOf(flags_.untied ? "output" : "tokens", piece);
  const auto score = Piece(vocabulary_, piece, weight);
  if (piece > 0) {
    const auto layer = std::make_shared<LayerOf<Tensors, Tensors>>();
    layer->register_parameter(name, weight);
    layer->function = [=](const Tensors& given) {
      return score(given[0], given[1]);
    };
    return Result(layer);
  }
  const auto layer = std::make_shared<LayerOf<Tensor, Tensors>>();
  layer->register_parameter(name, weight);
  const Function norm = Builder(flags_, device_, index, *layer).Norm("norm");
  layer->function = [=](const Tensor& x) { return score(norm(x), {}); };
  return Result(layer);
}

torch::nn::AnyModule Model::MakeModule(int index) const {
  return Make<torch::nn::AnyModule>(index);
}

pipeloom::StageFunction Model::MakeFunction(int index) const {
  return Make<pipeloom::StageFunction>(index);
}

pipeloom::LossFunction Model::Loss() const {
  if (flags_.output_pieces == 1) return SummedLoss;
  return
      [vocabulary = vocabulary_](const Tensor& scores, const Tensor& targets) {
        return vocabulary.CrossEntropy(scores, targets, at::Reduction::Sum);
      };
}

std::unique_ptr<torch::optim::AdamW> MakeOptimizer(
    const pipeloom::Tensors& weights) {
  using torch::optim::AdamWOptions;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const bool decays : {false, true}) {
    pipeloom::Tensors members = weights;
    std::erase_if(members, [&](auto& w) { return (w.dim() > 1) != decays; });
    groups.emplace_back(members,
                        std::make_unique<AdamWOptions>(
                            AdamWOptions()
                                .betas({0.9, 0.99})
                                .weight_decay(decays ? kWeightDecay : 0)));
  }
  return std::make_unique<torch::optim::AdamW>(groups);
}

void Update(torch::optim::AdamW& optimizer, int64_t step,
            double learning_rate) {
  const double warm_up =
      std::min(1.0, static_cast<double>(step) / kWarmUpSteps);
  for (auto& group : optimizer.param_groups())
    group.options().set_lr(learning_rate * warm_up);
  optimizer.step();
  optimizer.zero_grad();
}

pipeloom::LayerSplit SplitEvenly(const ModelFlags& flags, int stages) {
  if (flags.output_pieces > 1) return SplitWithPieces(flags, stages);
  pipeloom::LayerSplit split;
  for (int stage = 0; stage < stages; ++stage) {
    const int64_t blocks =
        (int64_t{flags.blocks} * (stage + 1) + stages / 2) / stages;
    split.stages.push_back(
        {.begin = split.num_layers(), .end = 1 + static_cast<int>(blocks)});
  }
  split.stages.back().end = flags.num_layers();
  return split;
}

Tensor SummedLoss(const Tensor& logits, const Tensor& targets) {
  return at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(),
                                /*weight=*/{}, at::Reduction::Sum);
}

}  // namespace gpt
