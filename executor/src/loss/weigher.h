// How much each microbatch's loss counts in the step's.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_WEIGHER_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_WEIGHER_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/loss/mask_recipe.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// What a microbatch's weight is proportional to. The first five are counted.
enum class Basis {
  kRows,
  kElements,
  kLabels,
  kShiftedLabels,
  kMask,
  kSum,
  kFixed
};
inline constexpr int kCounted = 5;
using Totals = std::array<double, kCounted>;

// What the last stage's rank tells the others of a call.
struct Tally {
  Basis basis = Basis::kFixed;
  // The basis is a guess until a loss has been read.
  bool is_guess = false;
  // The counts stay on its device, and no host knows them.
  bool on_device = false;
  bool uneven = false;
  // Undefined on a rank that has nothing to count in.
  std::optional<Totals> totals;
  // For Basis::kFixed.
  double weight = 1;
};

// What a microbatch is counted in: its targets, or else its labels.
Tensors TargetsOf(const Batch& batch);
// The labels that a microbatch is counted in, if it has any.
at::Tensor LabelsOf(const Batch& batch);

// For numbers that are not negative, to a relative `precision`.
bool IsNear(double a, double b, double precision);

// The weights are needed before the first backward, and so are counted from the
// targets. Under Reduction::kAuto what to count is a guess, until LossStudy has
// settled it. Methods may throw what libtorch throws.
class Weigher {
 public:
  Weigher(const ExecutorOptions& options, int num_microbatches,
          int num_replicas);

  // A call starts with these, in this order. The first is for the last stage's
  // rank.
  absl::StatusOr<Tally> Count(const Call& call);
  // `input_rows` stand in for what the last stage's rank could not count.
  void Adopt(const Tally& tally, const Call& call, double input_rows);
  // If they are uneven, the last stage's rank's are to be copied to the others.
  std::vector<double>& counts() { return counts_[Index(basis_)]; }
  const Totals& totals() const { return totals_; }
  // Weighs this pipeline among its replicas, given their mean totals. On a
  // device `device_total()` is to be averaged in place instead.
  void SetMeanTotals(const Totals& means) { mean_totals_ = means; }
  const at::Tensor& device_total() const { return device_total_; }
  // The replicas will tell their totals again, so the counts may change until
  // then.
  void AwaitReplicas() { awaits_replicas_ = true; }
  bool awaits_replicas() const { return awaits_replicas_; }
  void ReviseMeanTotals(const Totals& means);
  void SetScale(double scale) { scale_ = scale; }
  double scale() const { return scale_; }

  // For the rest of a call, Read() fails: the loss's terms may have other
  // weights, and the last stage's rank does not know that it should check.
  void Withhold() { is_withheld_ = true; }

  // For LossWeight.
  double Read(int microbatch);
  std::optional<double> Peek(int microbatch) const;
  bool MayBeEmpty(int microbatch) const {
    return is_mean() && (on_device_ || count(basis_, microbatch) == 0);
  }
  // The gradient from which `loss`'s backward starts.
  at::Tensor Seed(int microbatch, const at::Tensor& loss) const;
  // The same for a term with another basis, which the host can count.
  at::Tensor Seed(int microbatch, const at::Tensor& loss, Basis basis) const;
  // Whether a loss of these outputs can be weighed.
  absl::Status Admit(const Tensors& outputs, const Call& call);

  // For LossStudy. The first takes over a cross entropy's way of counting.
  void Recount(int64_t ignore_index, at::Tensor class_weights,
               const Call& call);
  // The same for Basis::kMask. Without a recipe it is a tensor of the batch.
  void LearnMask(std::optional<MaskRecipe> recipe, const Call& call);
  bool has_learnt_mask() const { return mask_.has_value(); }
  // `is_exact` if the loss divides by the very count, and not by a multiple.
  void Settle(Basis basis, bool is_exact);
  void SetTerms(size_t count) { has_several_terms_ = count > 1; }
  // Changes the guess, for the rest of a call.
  void Suppose(Basis basis) { basis_ = basis; }
  // Makes it a guess again until EndCall(), for an evaluation of another loss
  // than training's. It waits for the device.
  void Unsettle(const Call& call);
  void EndCall();
  // A backward will take the guessed weight.
  void RelyOnGuess() { was_read_ = true; }
  // The loss's terms have turned out to have weights of their own.
  void DisownGuess() { guessed_wrong_ = true; }
  double count(Basis basis, int microbatch) const {
    return counts_[Index(basis)][microbatch];
  }
  // What may be the weights of a masked mean, if anything.
  at::Tensor MaskOf(const Batch& batch) const;
  const at::Tensor& device_counts() const { return device_counts_; }

  // What weighs the call's microbatches in a mean, as float64s on `device`.
  at::Tensor Counts(c10::Device device) const;
  // The step's loss on this pipeline, from those of the microbatches.
  at::Tensor Total(const Tensors& losses) const;
  // The mean of those `values` that are defined.
  at::Tensor Mean(const Tensors& values) const;
  // This pipeline's share in a mean over replicas, as a float64 on `device`.
  at::Tensor Mass(c10::Device device) const;

  Basis basis() const { return basis_; }
  bool is_total() const { return basis_ == Basis::kSum; }
  bool is_mean() const { return basis_ < Basis::kSum; }
  bool is_exact() const { return is_exact_; }
  // Whether the replicas' last stages may find in this step that their divisors
  // differ. One term that divides by the very count cannot.
  bool replicas_compare() const {
    return options_.reduction == Reduction::kAuto && num_replicas_ > 1 &&
           is_mean() && (!is_exact_ || has_several_terms_);
  }
  // The call has one microbatch here, which other replicas' are weighed
  // against.
  bool is_lone() const { return active_ == 1 && num_replicas_ > 1; }
  // As far as the host knows.
  bool is_uneven() const;
  bool is_guess() const { return is_guess_; }
  bool on_device() const { return on_device_; }
  // Whether a stage has read a weight in this call, and how often ever.
  bool was_read() const { return was_read_; }
  int64_t reads() const { return reads_; }
  // Whether the first loss has changed this call's weights.
  bool guessed_wrong() const { return guessed_wrong_; }
  // The replicas have the same basis, and no host needs the counts.
  void AllowDevice(bool allowed) { may_use_device_ = allowed; }

 private:
  static int Index(Basis basis) {
    return basis < Basis::kSum ? static_cast<int>(basis) : 0;
  }
  double HostWeight(int microbatch, Basis basis) const;
  at::Tensor LabelCount(const Batch& batch, Basis basis) const;
  void CountLabels(const Call& call, Basis basis, bool may_stay);
  // Not once the replicas have been told of this step's counts for good.
  bool MayRecount(const Call& call) const {
    return !assumes_equal_rows_ &&
           (num_replicas_ == 1 || !call.training || awaits_replicas_);
  }
  void CountAllLabels(const Call& call);
  void AddUp();
  // Runs `change`, and notes whether that has moved a weight.
  template <typename Change>
  void Revise(Change change);
  // Those that are not defined count as 0.
  at::Tensor Weighted(const Tensors& values, bool by_count) const;

  const ExecutorOptions& options_;
  const int size_;
  const int num_replicas_;

  Basis basis_;
  bool is_guess_;
  bool is_exact_ = false;
  bool has_several_terms_ = false;
  // Beside this one, no negative label counts.
  int64_t ignore_index_ = -1;
  at::Tensor class_weights_;
  size_t mask_target_ = 1;
  std::optional<MaskRecipe> mask_;
  int64_t reads_ = 0;
  bool may_use_device_ = false;

  // The rest is of one call.
  int active_ = 0;
  std::optional<Basis> basis_of_training_;
  std::optional<MaskRecipe> mask_of_training_;
  std::array<std::vector<double>, kCounted> counts_;
  Totals totals_ = {};
  Totals mean_totals_ = {};
  bool on_device_ = false;
  at::Tensor device_counts_;
  at::Tensor device_total_;
  double fixed_ = 1;
  double scale_ = 1;
  bool is_withheld_ = false;
  bool was_read_ = false;
  bool guessed_wrong_ = false;
  bool awaits_replicas_ = false;
  // The weights before the changes that Revise() has yet to judge.
  std::vector<double> guess_;
  // With nothing to count in, the outputs must all have these rows.
  bool assumes_equal_rows_ = false;
  std::optional<int64_t> output_rows_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_WEIGHER_H_
