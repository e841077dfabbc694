// A GPT as a chain of layers, of which a rank builds only those it runs.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_

#include <torch/nn/module.h>
#include <torch/nn/modules/container/any.h>
#include <torch/optim/adamw.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "examples/train_gpt/flags.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/executor/tensors.h"
#include "pipeloom/executor/vocabulary.h"
#include "pipeloom/ir/layers.h"

namespace gpt {

template <typename In, typename Out>
struct LayerOf : torch::nn::Module {
  Out forward(const In& x) { return function(x); }

  std::function<Out(const In&)> function;
};
using Layer = LayerOf<at::Tensor, at::Tensor>;

// Layer 0 is the embedding, then come the blocks, and last the output layer or
// its pieces. A layer's first weights depend on the seed and its number alone.
class Model {
 public:
  Model(const ModelFlags& flags, c10::Device device);

  // Any layer but a piece.
  std::shared_ptr<Layer> MakeLayer(int index) const;
  // Any layer, as a module or as a function.
  torch::nn::AnyModule MakeModule(int index) const;
  pipeloom::StageFunction MakeFunction(int index) const;

  // The cross-entropy, summed over all tokens.
  pipeloom::LossFunction Loss() const;

 private:
  template <typename Result>
  Result Make(int index) const;

  ModelFlags flags_;
  c10::Device device_;
  pipeloom::Vocabulary vocabulary_;
  // The token embedding, which the output layer shares unless it is untied. If
  // it does, both are in as many pieces.
  pipeloom::Tensors tokens_;
};

// Matrices decay; biases and norms do not.
std::unique_ptr<torch::optim::AdamW> MakeOptimizer(
    const pipeloom::Tensors& weights);
// Takes the step of that number, counted from 1, and drops the gradients.
void Update(torch::optim::AdamW& optimizer, int64_t step, double learning_rate);

// Spreads the blocks over the stages, of which the first also gets the
// embedding and the last the output layer. A stage that is left with no layer
// passes its input on. Pieces count by their size.
pipeloom::LayerSplit SplitEvenly(const ModelFlags& flags, int stages);

// Model::Loss(), for whole logits.
at::Tensor SummedLoss(const at::Tensor& logits, const at::Tensor& targets);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_
