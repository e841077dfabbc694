// A small language model, with dropout if asked, and its data and loss.

#ifndef PIPELOOM_EXAMPLES_WHOLE_MODEL_H_
#define PIPELOOM_EXAMPLES_WHOLE_MODEL_H_

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "pipeloom/executor/batch.h"

inline constexpr int64_t kWords = 50;
inline constexpr int64_t kWidth = 16;

struct Block : torch::nn::Module {
  explicit Block(double rate) : dropout(rate) {}
  at::Tensor forward(const at::Tensor& x) {
    return x + at::dropout(down(at::gelu(up(x))), dropout, is_training());
  }

  double dropout;
  torch::nn::Linear up =
      register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down =
      register_module("down", torch::nn::Linear(4 * kWidth, kWidth));
};

struct Head : torch::nn::Module {
  explicit Head(const at::Tensor& table)
      : weight(register_parameter("weight", table)) {}
  at::Tensor forward(const at::Tensor& x) { return at::linear(x, weight); }

  at::Tensor weight;
};

inline torch::nn::Sequential MakeModel(double dropout = 0) {
  at::manual_seed(0);
  const torch::nn::Embedding embedding(kWords, kWidth);
  torch::nn::Sequential model(embedding);
  for (int i = 0; i < 4; ++i)
    model->push_back(std::make_shared<Block>(dropout));
  model->push_back(std::make_shared<Head>(embedding->weight));
  return model;
}

// Each word is to be followed by its triple. Lengths change, and some labels
// are padding.
inline pipeloom::Batch MakeBatch(int64_t step) {
  const int64_t length = 12 - step % 4;
  const at::Tensor words =
      (at::arange(8 * length) + step).square().div(7, "floor").view({8, -1}) %
      kWords;
  return {.inputs = {words},
          .targets = {(3 * words % kWords).masked_fill(words < 9, -100)}};
}

inline at::Tensor Loss(const at::Tensor& logits, const at::Tensor& labels) {
  return at::cross_entropy_loss(logits.flatten(0, 1), labels.flatten());
}

#endif  // PIPELOOM_EXAMPLES_WHOLE_MODEL_H_
