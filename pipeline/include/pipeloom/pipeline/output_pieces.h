// An output layer in pieces, as layers for a Pipeline. See vocabulary.h.

#ifndef PIPELOOM_PIPELINE_OUTPUT_PIECES_H_
#define PIPELOOM_PIPELINE_OUTPUT_PIECES_H_

#include <torch/nn/modules/container/any.h>

#include <cstdint>

#include "pipeloom/executor/stage.h"
#include "pipeloom/executor/vocabulary.h"

namespace pipeloom {

// The labels are the batch's first target. A checkpoint is that of the model
// with an Embedding and a Linear in place of these layers. Methods throw for
// arguments that do not fit.
class OutputPieces {
 public:
  // Copies the rows of a Linear's `weight`, and of its `bias` if that is
  // defined.
  OutputPieces(const at::Tensor& weight, const at::Tensor& bias, int pieces);

  const Vocabulary& vocabulary() const { return vocabulary_; }

  // An embedding that is tied to the pieces.
  torch::nn::AnyModule Embedding(int64_t padding = -1) const;
  // These end the model, in their order. The first takes the hidden state.
  torch::nn::AnyModule Layer(int piece) const;
  // The cross entropy, with at::Reduction::Mean or Sum.
  LossFunction Loss(int64_t reduction = at::Reduction::Mean,
                    int64_t ignore_index = -100) const;

 private:
  Vocabulary vocabulary_;
  Tensors weights_;
  Tensors biases_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_PIPELINE_OUTPUT_PIECES_H_
