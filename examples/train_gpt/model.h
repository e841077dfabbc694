// A GPT as a chain of layers, of which a rank builds only those it runs.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_

#include <torch/nn/module.h>
#include <torch/optim/adamw.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "examples/train_gpt/flags.h"
#include "pipeloom/executor/tensors.h"
#include "pipeloom/ir/layers.h"

namespace gpt {

struct Layer : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return function(x); }

  std::function<at::Tensor(const at::Tensor&)> function;
};

// Layer 0 is the embedding, then come the blocks, and last the output layer. A
// layer's first weights depend on the seed and its number alone.
class Model {
 public:
  Model(const ModelFlags& flags, c10::Device device);

  std::shared_ptr<Layer> MakeLayer(int index) const;

 private:
  ModelFlags flags_;
  c10::Device device_;
  // The token embedding, which the output layer shares unless it is untied.
  at::Tensor tokens_;
};

// Matrices decay; biases and norms do not.
std::unique_ptr<torch::optim::AdamW> MakeOptimizer(
    const pipeloom::Tensors& weights);
// Takes the step of that number, counted from 1, and drops the gradients.
void Update(torch::optim::AdamW& optimizer, int64_t step, double learning_rate);

// Spreads the blocks over the stages, of which the first also gets the
// embedding and the last the output layer. A stage that is left with no layer
// passes its input on.
pipeloom::LayerSplit SplitEvenly(const ModelFlags& flags, int stages);

// The cross-entropy, summed over all tokens.
at::Tensor SummedLoss(const at::Tensor& logits, const at::Tensor& targets);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_
