// A linear output layer and its cross entropy, cut by vocabulary into pieces.
//
// The pieces run in turn, on any ranks. Each computes the logits of its own
// words, and hands on two numbers for each token: the log-sum-exp so far, and
// the label's logit. The whole logits never exist.

#ifndef PIPELOOM_EXECUTOR_VOCABULARY_H_
#define PIPELOOM_EXECUTOR_VOCABULARY_H_

#include <ATen/core/Reduction.h>

#include <cstdint>
#include <string>

#include "pipeloom/executor/tensors.h"

namespace pipeloom {

// Like libtorch's operators, it throws for arguments that do not fit.
class Vocabulary {
 public:
  // The pieces' sizes differ by at most one word.
  Vocabulary(int64_t words, int pieces);

  int64_t words() const { return words_; }
  int pieces() const { return pieces_; }
  int64_t begin(int piece) const { return words_ * piece / pieces_; }
  int64_t end(int piece) const { return begin(piece + 1); }

  // A new weight with that piece's rows of a matrix or a bias.
  at::Tensor Rows(const at::Tensor& whole, int piece) const;
  // "weight[100:200/400]". A Pipeline's checkpoint joins parameters that are so
  // named, and holds "weight".
  std::string NameOf(const std::string& name, int piece) const;

  // The embedding of `tokens`, for a matrix that is tied to the pieces.
  at::Tensor Embed(const at::Tensor& tokens, const Tensors& weights,
                   int64_t padding = -1) const;

  // Adds that piece's words to the `scores` of the pieces before it, of which
  // the first has none. `labels` has the shape of `hidden` without its last
  // dimension, and `bias` may be undefined. Scores have at least 32 bits.
  at::Tensor Score(int piece, const at::Tensor& hidden,
                   const at::Tensor& weight, const at::Tensor& bias,
                   const at::Tensor& labels,
                   const at::Tensor& scores = {}) const;

  // From the last piece's scores: what cross_entropy() gives for the whole
  // logits.
  at::Tensor CrossEntropy(const at::Tensor& scores, const at::Tensor& labels,
                          int64_t reduction = at::Reduction::Mean,
                          int64_t ignore_index = -100) const;

 private:
  void CheckRows(const at::Tensor& weight, int piece) const;

  int64_t words_;
  int pieces_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_VOCABULARY_H_
