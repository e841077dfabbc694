// Reads from a loss's autograd graph how it reduces its microbatch.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_GRAPH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_GRAPH_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// A term that is a mean.
struct MeanTerm {
  // It divides by `count`, times `factor` if that is defined.
  double count = 1;
  at::Tensor factor;
  // The relative error of `count` times `factor`.
  double precision = 1e-4;
  // For a sum that is divided by hand: its first divisor, or 0 if that is a
  // tensor.
  std::optional<double> first_divisor;
  // No divisor can be seen, and `count` is the rows.
  bool is_assumed = false;
  // It is over elements that a mask has picked, or the host has counted.
  bool over_selection = false;
  // For a cross entropy.
  bool over_labels = false;
  int64_t ignore_index = 0;
  at::Tensor class_weights;
  at::Tensor labels;
};

// How far a reading can be trusted without a trial of the function.
enum class Doubt {
  kNone,
  // It is likely to be right, and stands where no trial is possible.
  kSlight,
  kGrave,
};

struct LossShape {
  enum class Kind {
    kMean,
    kSum,
    // It reduces in a way that no weight of a microbatch is sure to match.
    kUnsure,
  };

  Kind kind = Kind::kMean;
  Doubt doubt = Doubt::kNone;
  // The stage has computed part of it.
  bool in_stage = false;
  // It holds the product of each row with each other one.
  bool pairs_rows = false;
  // The first node of the loss function, or the one after the last layer of a
  // stage that computes the loss.
  uint64_t first_node = 0;
  // Those that depend on the batch. There are none if no divisor can be seen.
  std::vector<MeanTerm> means;
  // The numbers by which they, or else the sums, are multiplied.
  std::vector<double> multipliers;
  // For each term that is not multiplied by 0, the product of the host's
  // numbers that scale it, other than a sum's divisor.
  std::vector<double> scales;
  // The tensors without a graph that scale a term of the batch.
  Tensors weights;
  // One of the host's numbers may have come from the batch's size.
  bool has_factor = false;
  // A sum that is not among `means` is divided by a single number, or its
  // elements are, or some term cannot be seen into.
  bool may_divide_by_count = false;
  // Beside its `means` it has a term whose divisor cannot be seen.
  bool has_hidden_term = false;
  // Every term is multiplied by 0.
  bool is_void = false;
};

// Whether multiplying by `factor` may well be dividing by a count.
bool IsReciprocal(double factor);
// The relative error of a count in this type.
double PrecisionOf(c10::ScalarType type);
// What a cross entropy divides by. `counted` is a mask of the labels.
at::Tensor CountOfLabels(const at::Tensor& labels, const at::Tensor& counted,
                         const at::Tensor& class_weights);

// The numbers from which a forward's nodes start.
struct FirstNodes {
  uint64_t of_stage;
  uint64_t of_loss;
};

// What is known of the host's numbers that scale a loss.
struct Factors {
  bool IsCount(double number) const;
  // Whether it may have been computed from the rows.
  bool IsUnsure(double number) const;
  bool IsShared(const at::Tensor& tensor) const;

  bool are_constant = false;
  // The microbatch's.
  double rows = 0;
  // Those that the host has read from tensors.
  absl::Span<const double> reads;
  // The batch's single numbers that every microbatch has, such as a count of
  // all its labels.
  absl::Span<const at::Tensor> shared;
};

// `targets` are what the loss function was given. An operation that may carry
// anything between rows is a doubt.
LossShape ReadLoss(const at::Tensor& loss, FirstNodes first,
                   const Tensors& targets, const Factors& factors);

// Whether a number that has a graph takes more than weights.
bool DependsOnBatch(const at::Tensor& number, FirstNodes first);

// Whether the nodes from `first_of_loss` on have a product of matrices, or a
// kernel that is not PyTorch's own.
bool IsHeavy(const at::Tensor& loss, uint64_t first_of_loss);

// Whether a term that a stage has computed takes the batch only through means
// over all of its rows. One of weights alone does so too.
bool IsPlainMean(const at::Tensor& loss, uint64_t first_of_stage);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_GRAPH_H_
