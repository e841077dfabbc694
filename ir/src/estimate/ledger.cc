// Activations have 16 bits, so a tensor of n numbers for each token takes 2n
// bytes, and 4n in float32.

#include "ir/src/estimate/ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace pipeloom::estimate {
namespace {

class Bookkeeper {
 public:
  Bookkeeper(const ModelShape& shape, const EstimateOptions& options)
      : shape_(shape),
        options_(options),
        fused_(!options.transformers_kernels),
        hidden_(shape.hidden) {}

  const Ledger& ledger() const { return ledger_; }

  void Embed(bool is_copy = false) {
    const double table = shape_.vocabulary * hidden_;
    AddWeight(table);
    AddWeight(shape_.positions * hidden_);
    if (is_copy) ledger_.tied_weights += table;
    ledger_.saved += 8;
    ledger_.left_for_weight += 8 + 2 * hidden_;
    ledger_.forward.traffic += 4 * hidden_;
    ledger_.forward.summed += 2 * hidden_;
    // Its gradient is a whole table, which is cleared and then added.
    ledger_.weight.traffic += 12 * table / options_.sequence / options_.rows;
    if (shape_.drops_embedding) Dropout(hidden_);
    Pass(4 * hidden_, 2 * hidden_);
  }

  void RunBlock(const ModelShape::Block& block) {
    Normalize(hidden_, hidden_);
    shape_.key_rank > 0 ? ProjectLatent() : ProjectHeads();
    Attend(block.window);
    Linear(shape_.heads * shape_.value_size, hidden_, shape_.biases_output);
    EndHalf();
    Normalize(hidden_, hidden_);
    if (block.has_experts) {
      RunExperts();
    } else {
      KeepInput(hidden_);
      RunMlp(shape_.intermediate, 1, 1, shape_.biases_mlp);
    }
    EndHalf();
  }

  // Joins the hidden state with the next token's embedding.
  void JoinEmbedding() {
    Embed(/*is_copy=*/true);
    Normalize(hidden_, hidden_);
    Normalize(hidden_, hidden_);
    Linear(2 * hidden_, hidden_, /*bias=*/false);
  }

  void Predict(bool has_own_weights) {
    const double words = shape_.vocabulary;
    Normalize(hidden_, hidden_);
    const double with_norm = ledger_.weights;
    Linear(hidden_, words, /*bias=*/false);
    if (!has_own_weights) ledger_.weights = with_norm;
    if (has_own_weights && shape_.is_tied)
      ledger_.tied_weights = hidden_ * words;
    ledger_.input.summed += 2 * hidden_;
    if (shape_.caps_logits) Elementwise(2 * words, 12 * words, 14 * words);
    // The probabilities, in float32.
    ledger_.saved_by_loss += 4 * words;
    if (fused_) {
      Elementwise(4 * words, 20 * words, 10 * words);
      Pass(2 * words, 2 * words);
    } else {
      Elementwise(4 * words, 18 * words, 22 * words);
      Pass(6 * words, 8 * words);
    }
  }

  // One of the pieces of executor/vocabulary.h, which keep 16-bit logits.
  void PredictPiece(int piece) {
    const auto first_word = [&](int index) {
      return std::floor(shape_.vocabulary * index / options_.output_pieces);
    };
    const double words = first_word(piece + 1) - first_word(piece);
    if (piece == 0) Normalize(hidden_, hidden_);
    Linear(hidden_, words, /*bias=*/false);
    if (shape_.is_tied) ledger_.tied_weights = hidden_ * words;
    if (piece > 0) ledger_.shared = 2 * hidden_;
    ledger_.carried = 8;
    // The pieces' gradients of the hidden state are added up.
    Elementwise(0, 0, 6 * hidden_);
    ledger_.input.summed += 2 * hidden_;
    Elementwise(2 * words + 16, 20 * words, 28 * words);
    Pass(4 * words, 6 * words);
  }

 private:
  void AddWeight(double count) {
    ledger_.weights += count;
    ledger_.largest_weight = std::max(ledger_.largest_weight, count);
  }
  void Pass(double forward, double backward) {
    ledger_.passing_forward = std::max(ledger_.passing_forward, forward);
    ledger_.passing_backward = std::max(ledger_.passing_backward, backward);
  }
  void Elementwise(double saved, double forward, double backward) {
    ledger_.saved += saved;
    ledger_.forward.traffic += forward;
    ledger_.input.traffic += backward;
  }
  // Drawing the mask takes longer than moving the numbers.
  void Dropout(double size) { Elementwise(size, 13 * size, 5 * size); }

  // For one or more products that take the same input.
  void KeepInput(double size) {
    ledger_.saved += 2 * size;
    ledger_.left_for_weight += 2 * size;
  }
  // A token goes through `uses` of the `copies`.
  void Product(double in, double out, bool bias, double copies = 1,
               double uses = 1) {
    AddWeight(copies * in * out);
    if (bias) {
      ledger_.weights += copies * out;
      Elementwise(0, 4 * uses * out, 2 * uses * out);
    }
    for (Work* work : {&ledger_.forward, &ledger_.input, &ledger_.weight})
      work->matmul_flops += 2 * uses * in * out;
    ledger_.left_for_weight += 2 * uses * out;
  }
  void Linear(double in, double out, bool bias) {
    KeepInput(in);
    Product(in, out, bias);
  }

  void Normalize(double size, double weights) {
    ledger_.weights += shape_.norm == Norm::kLayer ? 2 * weights : weights;
    if (fused_ || shape_.norm == Norm::kLayer)
      return Elementwise(2 * size, 4 * size, 10 * size);
    Elementwise((shape_.norm == Norm::kRms ? 6 : 8) * size, 36 * size,
                70 * size);
  }

  void EndHalf() {
    if (shape_.norms_after) Normalize(hidden_, hidden_);
    if (shape_.drops_residual) Dropout(hidden_);
    Elementwise(0, 6 * hidden_, 6 * hidden_);
    ledger_.forward.summed += 2 * hidden_;
    ledger_.input.summed += 2 * hidden_;
  }

  void Rotate(double size) {
    if (shape_.positions == 0)
      Elementwise(0, (fused_ ? 4 : 20) * size, (fused_ ? 4 : 26) * size);
  }

  void ProjectHeads() {
    const double queries = shape_.heads * shape_.key_size;
    const double keys = shape_.key_heads * shape_.key_size;
    KeepInput(hidden_);
    for (const double size : {queries, keys, keys})
      Product(hidden_, size, shape_.biases_qkv);
    if (shape_.norms_heads) {
      Normalize(queries, shape_.key_size);
      Normalize(keys, shape_.key_size);
    }
    Rotate(queries + keys);
  }

  void ProjectLatent() {
    const double queries = shape_.heads * shape_.key_size;
    const double unrotated =
        shape_.heads * (shape_.key_size - shape_.rotary_size);
    KeepInput(hidden_);
    if (const double rank = shape_.query_rank; rank > 0) {
      Product(hidden_, rank, shape_.biases_qkv);
      Normalize(rank, rank);
      Linear(rank, queries, /*bias=*/false);
    } else {
      Product(hidden_, queries, /*bias=*/false);
    }
    Product(hidden_, shape_.key_rank + shape_.rotary_size, shape_.biases_qkv);
    Normalize(shape_.key_rank, shape_.key_rank);
    Linear(shape_.key_rank, unrotated + shape_.heads * shape_.value_size,
           /*bias=*/false);
    Rotate((shape_.heads + 1) * shape_.rotary_size);
    // The values are a view, which keeps the keys beside them.
    const bool is_view = !fused_ && options_.rows == 1;
    Elementwise(is_view ? 2 * unrotated : 0, 8 * queries, 8 * queries);
  }

  void Attend(double window) {
    const double sequence = options_.sequence;
    const bool slides = window > 0 && window <= sequence;
    const bool repeats = options_.eager_attention || (slides && !fused_);
    const double pair = shape_.key_size + shape_.value_size;
    const double inputs = shape_.heads * shape_.key_size +
                          (repeats ? shape_.heads : shape_.key_heads) * pair;
    ledger_.saved += 2 * inputs;
    if (!options_.eager_attention) {
      const double seen = slides && fused_
                              ? window * (1 - window / sequence / 2)
                          : slides ? sequence
                                   : sequence / 2;
      const double flops = 2 * shape_.heads * pair * seen;
      ledger_.forward.attention_flops += flops;
      ledger_.input.attention_flops += 2.5 * flops;
      // Each head's sum of exponentials, and a mask for the window.
      ledger_.saved +=
          4 * shape_.heads + (slides && !fused_ ? 2 * sequence : 0);
      return Pass(2 * inputs, 2 * inputs);
    }
    const double scores = shape_.heads * sequence;
    ledger_.forward.matmul_flops += 2 * pair * scores;
    ledger_.input.matmul_flops += 4 * pair * scores;
    const bool in_float = !fused_ && shape_.norm != Norm::kLayer;
    const double kept = in_float ? 6 : 2;
    Elementwise(kept * scores,
                (fused_     ? 8
                 : in_float ? 28
                            : 16) *
                    scores,
                (fused_     ? 14
                 : in_float ? 30
                            : 18) *
                    scores);
    if (shape_.caps_attention)
      Elementwise(2 * scores, 12 * scores, 14 * scores);
    if (shape_.drops_attention) {
      Dropout(scores);
      if (!in_float) ledger_.saved += 2 * scores;
    }
    Pass((in_float ? 6 : 2) * scores, (in_float ? 6 : 4) * scores);
  }

  // The input has been kept.
  void RunMlp(double width, double copies, double uses, bool bias) {
    const double size = uses * width;
    for (int half = 0; half < (shape_.is_gated ? 2 : 1); ++half)
      Product(hidden_, width, bias, copies, uses);
    // Written out in Python, it saves four tensors in place of one.
    const bool is_spelt_out = !fused_ && (shape_.activation == "gelu_new" ||
                                          shape_.activation == "gelu_fast");
    if (is_spelt_out) {
      Elementwise(8 * size, 36 * size, 56 * size);
    } else {
      const bool keeps_output = !fused_ && shape_.activation == "relu";
      Elementwise(keeps_output && !shape_.is_gated ? 0 : 2 * size, 4 * size,
                  6 * size);
      if (keeps_output && shape_.is_gated) ledger_.saved -= 2 * size;
    }
    if (shape_.is_gated)
      Elementwise((fused_ ? 2 : 4) * size, (fused_ ? 2 : 6) * size,
                  (fused_ ? 4 : 12) * size);
    KeepInput(size);
    Product(width, hidden_, bias, copies, uses);
    Pass(4 * hidden_,
         2 * hidden_ + (shape_.is_gated || is_spelt_out ? 4 : 2) * size);
  }

  void RunExperts() {
    const double chosen = shape_.experts_per_token;
    const bool copies_input = shape_.routes_in_float && !fused_;
    if (copies_input) KeepInput(2 * hidden_);
    if (!copies_input || shape_.shared_intermediate > 0) KeepInput(hidden_);
    Product(hidden_, shape_.experts, /*bias=*/false);
    // The router's scores, and each choice's weight and places.
    ledger_.saved += 4 * shape_.experts + 40 * chosen;
    if (copies_input) {
      const double weights = 4 * hidden_ * shape_.experts;
      ledger_.saved += weights / options_.sequence / options_.rows;
    }
    KeepInput(chosen * hidden_);
    RunMlp(shape_.expert_intermediate, shape_.experts, chosen, /*bias=*/false);
    // Each result is kept for its weight's gradient.
    Elementwise(2 * chosen * hidden_, 16 * chosen * hidden_,
                20 * chosen * hidden_);
    if (shape_.shared_intermediate > 0)
      RunMlp(shape_.shared_intermediate, 1, 1, shape_.biases_mlp);
    if (shape_.gates_shared) {
      Product(hidden_, 1, /*bias=*/false);
      Elementwise(2 * hidden_, 4 * hidden_, 8 * hidden_);
    }
  }

  const ModelShape& shape_;
  const EstimateOptions& options_;
  const bool fused_;
  const double hidden_;
  Ledger ledger_;
};

}  // namespace

Ledger EmbeddingLedger(const ModelShape& shape,
                       const EstimateOptions& options) {
  Bookkeeper layer(shape, options);
  layer.Embed();
  Ledger ledger = layer.ledger();
  // Tokens have no gradient, so there is no I.
  ledger.weight.traffic += std::exchange(ledger.input, {}).traffic;
  return ledger;
}

Ledger BlockLedger(const ModelShape& shape, const ModelShape::Block& block,
                   const EstimateOptions& options) {
  Bookkeeper layer(shape, options);
  layer.RunBlock(block);
  return layer.ledger();
}

Ledger MultiTokenLedger(const ModelShape& shape,
                        const EstimateOptions& options) {
  Bookkeeper layer(shape, options);
  layer.JoinEmbedding();
  layer.RunBlock(shape.blocks.back());
  layer.Predict(/*has_own_weights=*/false);
  return layer.ledger();
}

Ledger OutputLedger(const ModelShape& shape, const EstimateOptions& options,
                    int piece) {
  Bookkeeper layer(shape, options);
  options.output_pieces > 1 ? layer.PredictPiece(piece)
                            : layer.Predict(/*has_own_weights=*/true);
  return layer.ledger();
}

}  // namespace pipeloom::estimate
