// Adds up what a layer's operations compute, move and save.

#ifndef PIPELOOM_IR_SRC_ESTIMATE_LEDGER_H_
#define PIPELOOM_IR_SRC_ESTIMATE_LEDGER_H_

#include "ir/src/estimate/model_shape.h"
#include "pipeloom/ir/estimate.h"

namespace pipeloom::estimate {

// Work for one token.
struct Work {
  double matmul_flops = 0;
  double attention_flops = 0;
  // Bytes that are read and written by all else.
  double traffic = 0;
  // Bytes that tensor parallelism sums over its devices.
  double summed = 0;
};

// Memory is in bytes for each token, over all tensor-parallel devices.
struct Ledger {
  double weights = 0;
  // As many of them as are the embedding's, and the largest single tensor's.
  double tied_weights = 0;
  double largest_weight = 0;

  Work forward, input, weight;

  // What F saves, and what I leaves for W: the inputs of matrix products, and
  // the gradients of their outputs.
  double saved = 0;
  double left_for_weight = 0;
  // As much of `saved` as the loss keeps.
  double saved_by_loss = 0;
  // As much of it as the layer before keeps too.
  double shared = 0;
  // What it hands on beside the hidden state.
  double carried = 0;
  // Above `saved`.
  double passing_forward = 0;
  double passing_backward = 0;
};

Ledger EmbeddingLedger(const ModelShape& shape, const EstimateOptions& options);
Ledger BlockLedger(const ModelShape& shape, const ModelShape::Block& block,
                   const EstimateOptions& options);
Ledger MultiTokenLedger(const ModelShape& shape,
                        const EstimateOptions& options);
Ledger OutputLedger(const ModelShape& shape, const EstimateOptions& options,
                    int piece);

}  // namespace pipeloom::estimate

#endif  // PIPELOOM_IR_SRC_ESTIMATE_LEDGER_H_
