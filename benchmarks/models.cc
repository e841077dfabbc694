#include "benchmarks/models.h"

#include <ATen/ATen.h>

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "examples/train_gpt/model.h"

namespace pipeloom::bench {
namespace {

using at::Tensor;

// The layers of every model but the GPT.
constexpr int kLayers = 4;
constexpr gpt::ModelFlags kGpt = {.blocks = 8,
                                  .width = 256,
                                  .heads = 4,
                                  .context = 128,
                                  .vocabulary = 12288,
                                  .untied = true};

struct Layer {
  std::function<Tensor(const Tensor&)> forward;
  Tensors weights;
};

Layer MakeLayer(const std::string& model, int index, c10::Device device) {
  if (model == "linear") {
    const Tensor weight = at::empty({16, 16}, device).requires_grad_();
    const Tensor bias = at::zeros({16}, device).requires_grad_();
    return {[=](const Tensor& x) { return at::linear(x, weight, bias); },
            {weight, bias}};
  }
  if (model == "norm") {
    const Tensor weight = at::ones({1024}, device).requires_grad_();
    const Tensor bias = at::zeros({1024}, device).requires_grad_();
    return {[=](const Tensor& x) {
              return at::layer_norm(x, {1024}, weight, bias);
            },
            {weight, bias}};
  }
  // The transformer is the GPT's blocks, without the embedding before them.
  if (model == "transformer") ++index;
  const auto layer = gpt::Model(kGpt, device).MakeLayer(index);
  return {layer->function, layer->parameters()};
}

}  // namespace

Model::Model(std::string name, c10::Device device)
    : name_(std::move(name)), device_(device) {
  const std::map<std::string, std::vector<int64_t>> shapes = {
      {"linear", {2, 16}},
      {"norm", {1, 1024, 1024}},
      {"transformer", {2, kGpt.context, kGpt.width}},
      {"gpt", {2, kGpt.context}}};
  TORCH_CHECK(shapes.contains(name_), "there is no model \"", name_, "\"");
  shape_ = shapes.at(name_);
}

LayerSplit Model::SplitEvenly(int stages) const {
  if (name_ == "gpt") return gpt::SplitEvenly(kGpt, stages);
  TORCH_CHECK(stages <= kLayers, name_, " cannot fill ", stages, " stages");
  return EvenSplit(kLayers, stages);
}

Stage Model::MakeStage(int index, LayerRange range) const {
  Stage stage = {.index = index, .recompute = range.recompute};
  std::vector<Layer> layers;
  for (int i = range.begin; i < range.end; ++i) {
    layers.push_back(MakeLayer(name_, i, device_));
    for (const Tensor& weight : layers.back().weights) {
      stage.parameters.push_back(weight);
      if (weight.dim() < 2) continue;
      at::manual_seed(i + weight.numel());
      weight.detach().copy_(at::randn(weight.sizes()) /
                            std::sqrt(weight.size(1)));
    }
  }
  stage.forward = [layers = std::move(layers)](Tensor x) {
    for (const Layer& layer : layers) x = layer.forward(x);
    return x;
  };
  return stage;
}

LossFunction Model::loss() const {
  if (name_ != "gpt") {
    return [](const Tensor& y, const Tensor& t) { return at::mse_loss(y, t); };
  }
  return [](const Tensor& logits, const Tensor& targets) {
    return at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten());
  };
}

Batch Model::MakeBatch(int microbatches) const {
  at::manual_seed(0);
  std::vector<int64_t> repeated = shape_;
  repeated.insert(repeated.begin(), microbatches);
  const auto draw = [&] {
    const Tensor one = name_ == "gpt" ? at::randint(256, shape_, at::kLong)
                                      : at::randn(shape_);
    return one.to(device_).expand(repeated).flatten(0, 1);
  };
  return {.inputs = {draw()}, .targets = {draw()}};
}

}  // namespace pipeloom::bench
