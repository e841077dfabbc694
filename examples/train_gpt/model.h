// A GPT as a chain of layers, of which a rank builds only those it runs.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "examples/train_gpt/flags.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/layers.h"

namespace gpt {

// A weight, and AdamW's running means of its gradient and of its square.
struct Parameter {
  std::string name;
  at::Tensor value;
  at::Tensor mean;
  at::Tensor square;
};

// Layer 0 is the embedding, then come the blocks, and last the output layer.
struct Layer {
  int index = 0;
  std::vector<Parameter> parameters;
  std::function<at::Tensor(const at::Tensor&)> forward;
};

// A run of layers, which may be empty. A layer's first weights depend on the
// seed and its number alone.
class Segment {
 public:
  Segment(const ModelFlags& flags, pipeloom::LayerRange range,
          c10::Device device);

  const std::vector<Layer>& layers() const { return layers_; }
  // Each weight once, though a tied one may serve two of the layers.
  const std::vector<Parameter>& parameters() const { return parameters_; }

  at::Tensor Forward(at::Tensor x) const;
  // The stage refers to this segment, which must stay where it is.
  pipeloom::Stage AsStage(int index) const;

  // Takes AdamW's step of that number, counted from 1, and drops the gradients.
  void Update(int64_t step, double learning_rate) const;

 private:
  std::vector<Layer> layers_;
  std::vector<Parameter> parameters_;
  // The token embedding, if it is tied to a layer of another segment.
  at::Tensor tied_;
  bool recompute_ = false;
};

// Spreads the blocks over the stages, of which the first also gets the
// embedding and the last the output layer. A stage that is left with no layer
// passes its input on.
pipeloom::LayerSplit SplitEvenly(const ModelFlags& flags, int stages);

// The cross-entropy, summed over all tokens.
at::Tensor SummedLoss(const at::Tensor& logits, const at::Tensor& targets);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_MODEL_H_
