// Learns how a loss makes its mask from the batch, as in `y != 0` or
// `attention_mask[:, 1:] > 0`. The other microbatches' masks can then be
// counted before their forwards.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_MASK_RECIPE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_MASK_RECIPE_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "executor/src/loss/loss_graph.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// It works row by row, so the counts of two batches add up to that of both.
struct MaskRecipe {
  // The mask's sum as one float64, or undefined if the batch does not fit.
  at::Tensor Count(const Batch& batch) const;

  // Gives the mask, though perhaps in another shape. It may throw.
  std::function<at::Tensor(const Batch&)> make;
  // Its operators, but for those that only cast or rearrange.
  std::string name;
  // How often the loss repeats each of its elements.
  double copies = 1;
  // The loss's has another shape, which need not start with the rows.
  bool is_flat = false;
  // It is made of LabelsOf() alone, and tells none apart but the negative.
  bool is_of_labels = false;
  // It is what a cross entropy counts.
  bool is_counted = false;
};

// An OpWatch shows it the operators.
class MaskWatch {
 public:
  // What `batch` shares with an `other` microbatch has no rows.
  MaskWatch(const Batch& batch, const Batch& other, double rows, bool training);

  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

  // These two are of the `mean` that `op` has just made. The first is the mask
  // to whose sum its divisor is in proportion, if that is known.
  std::optional<MaskRecipe> MaskBehind(const OperatorCall& op,
                                       const MeanTerm& mean) const;
  // Whether that divisor depends on more than the batch's sizes.
  bool CountsData(const OperatorCall& op, const MeanTerm& mean) const;
  // Whether that number is made of a mask's sum, or of whether it is empty.
  bool IsOfMask(const at::Tensor& number) const {
    return sums_.Find(number) != nullptr;
  }
  // Whether the host has asked if a mask is empty.
  bool has_been_tested() const { return has_been_tested_; }
  // The same, or whether one has picked elements.
  bool was_asked_about() const { return has_been_tested_ || !tested_.empty(); }
  // The latest of those masks that is empty. It waits for the device.
  std::optional<MaskRecipe> FindEmpty() const;

  // By their names, the sums of the masks that it may have divided by.
  std::map<std::string, at::Tensor> Counts() const;

  // Of the masks whose sum has divided something, or that have picked elements,
  // the latest whose count is `divisor`, or else a whole part of it. It waits
  // for the device.
  std::optional<MaskRecipe> Find(double divisor, double precision) const {
    return FindIn(used_, divisor, precision);
  }
  // What a cross entropy has counted in these labels, if that is known.
  std::optional<MaskRecipe> CountedIn(const at::Tensor& labels) const;
  // As Find(), among all that have been reduced, as by `mask.mean()`.
  std::optional<MaskRecipe> FindReduced(double divisor,
                                        double precision) const {
    return FindIn(reduced_, divisor, precision);
  }

 private:
  std::optional<MaskRecipe> FindIn(const std::vector<MaskRecipe>& recipes,
                                   double divisor, double precision) const;
  void FollowPicks(const OperatorCall& op, const Tensors& results);
  // Those that a cross entropy counts.
  std::optional<MaskRecipe> LabelsIn(const OperatorCall& op) const;
  void FollowSum(const OperatorCall& op, const at::Tensor& result);
  void NoteUse(const OperatorCall& op, const at::Tensor& result);
  std::optional<MaskRecipe> Follow(const OperatorCall& op,
                                   const at::Tensor& result) const;
  std::optional<MaskRecipe> Repeat(const OperatorCall& op,
                                   const at::Tensor& result) const;

  const Batch& batch_;
  const bool training_;
  ByTensor<MaskRecipe> masks_;
  // The numbers that are made of a mask's sum.
  ByTensor<MaskRecipe> sums_;
  // What is as long as a mask has picked. That mask may be unknown.
  ByTensor<std::optional<MaskRecipe>> picked_;
  std::vector<MaskRecipe> used_;
  bool has_been_tested_ = false;
  std::vector<std::pair<at::Tensor, MaskRecipe>> counted_;
  std::vector<MaskRecipe> tested_;
  std::vector<MaskRecipe> reduced_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_MASK_RECIPE_H_
