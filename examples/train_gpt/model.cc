#include "examples/train_gpt/model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace gpt {
namespace {

using at::Tensor;
using Function = std::function<Tensor(const Tensor&)>;

constexpr double kInitialDeviation = 0.02;
constexpr int kWarmUpSteps = 10;
constexpr double kWeightDecay = 0.01;
constexpr char kTokens[] = "tokens";

// Makes the parts of one layer, and lists their weights in it.
class Builder {
 public:
  Builder(const ModelFlags& flags, c10::Device device, Layer& layer)
      : flags_(flags), device_(device), layer_(layer) {}

  // Drawn on the CPU, so that every device starts from the same values.
  Tensor Matrix(const std::string& name, int64_t rows, int64_t columns,
                double deviation = kInitialDeviation) {
    // The output layer's copy of a tied embedding must draw what layer 0 does.
    const int owner = name == kTokens ? 0 : layer_.index;
    std::vector<uint64_t> key = {flags_.seed, flags_.seed >> 32,
                                 static_cast<uint64_t>(owner)};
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

  Tensor Share(const Parameter& parameter) {
    return layer_.parameters.emplace_back(parameter).value;
  }

 private:
  Tensor Add(const std::string& name, const Tensor& initial) {
    const Tensor value =
        initial.to(device_, flags_.float64 ? at::kDouble : at::kFloat);
    value.requires_grad_();
    return Share({name, value, at::zeros_like(value), at::zeros_like(value)});
  }

  const ModelFlags& flags_;
  c10::Device device_;
  Layer& layer_;
};

Function Embedding(const ModelFlags& flags, Builder& builder) {
  const Tensor tokens = builder.Matrix(kTokens, flags.vocabulary, flags.width);
  const Tensor positions =
      builder.Matrix("positions", flags.context, flags.width);
  return [=](const Tensor& x) { return at::embedding(tokens, x) + positions; };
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

// `tokens` is the tied embedding, if layer 0 is at hand.
Function Output(const ModelFlags& flags, Builder& builder,
                const Parameter* tokens) {
  const Tensor weight = tokens
                            ? builder.Share(*tokens)
                            : builder.Matrix(flags.untied ? "output" : kTokens,
                                             flags.vocabulary, flags.width);
  const Function norm = builder.Norm("norm");
  return [=](const Tensor& x) { return at::linear(norm(x), weight); };
}

}  // namespace

Segment::Segment(const ModelFlags& flags, pipeloom::LayerRange range,
                 c10::Device device)
    : recompute_(range.recompute) {
  const int last = flags.num_layers() - 1;
  const bool whole = range.begin == 0 && range.end > last;
  for (int index = range.begin; index < range.end; ++index) {
    Layer layer{.index = index};
    Builder builder(flags, device, layer);
    const bool shares = index == last && whole && !flags.untied;
    if (index == 0) {
      layer.forward = Embedding(flags, builder);
    } else if (index < last) {
      layer.forward = Block(flags, builder);
    } else {
      layer.forward =
          Output(flags, builder, shares ? &parameters_[0] : nullptr);
    }
    if (layer.parameters[0].name == kTokens && !whole && !flags.untied) {
      tied_ = layer.parameters[0].value;
    }
    parameters_.insert(parameters_.end(),
                       layer.parameters.begin() + (shares ? 1 : 0),
                       layer.parameters.end());
    layers_.push_back(std::move(layer));
  }
}

Tensor Segment::Forward(Tensor x) const {
  for (const Layer& layer : layers_) x = layer.forward(x);
  return x;
}

pipeloom::Stage Segment::AsStage(int index) const {
  pipeloom::Stage stage{.index = index, .recompute = recompute_};
  // Whatever a schedule's skip connections bring comes after the first input.
  stage.forward = [this](const pipeloom::Tensors& in) {
    return Forward(in[0]);
  };
  for (const Parameter& parameter : parameters_) {
    stage.parameters.push_back(parameter.value);
  }
  if (tied_.defined()) stage.tied[kTokens] = tied_;
  return stage;
}

void Segment::Update(int64_t step, double learning_rate) const {
  if (parameters_.empty()) return;
  const c10::NoGradGuard no_grad;
  const double warm_up =
      std::min(1.0, static_cast<double>(step) / kWarmUpSteps);
  const Tensor count =
      at::full({}, static_cast<double>(step),
               parameters_[0].value.options().dtype(at::kFloat));
  // Matrices decay; biases and norms do not.
  for (const bool decays : {false, true}) {
    std::vector<Tensor> values, gradients, means, squares;
    for (const Parameter& parameter : parameters_) {
      if ((parameter.value.dim() > 1) != decays) continue;
      values.push_back(parameter.value);
      gradients.push_back(std::exchange(parameter.value.mutable_grad(), {}));
      means.push_back(parameter.mean);
      squares.push_back(parameter.square);
    }
    if (values.empty()) continue;
    at::_fused_adamw_(values, gradients, means, squares, /*max_exp_avg_sqs=*/{},
                      std::vector<Tensor>(values.size(), count),
                      learning_rate * warm_up, /*beta1=*/0.9, /*beta2=*/0.99,
                      decays ? kWeightDecay : 0.0, /*eps=*/1e-8,
                      /*amsgrad=*/false, /*maximize=*/false);
  }
}

pipeloom::LayerSplit SplitEvenly(const ModelFlags& flags, int stages) {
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
