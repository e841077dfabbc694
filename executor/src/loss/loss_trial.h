// Tries a loss function on two microbatches at once, where its graph leaves in
// doubt how it would weigh them.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_

#include <array>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

struct TrialResult {
  // Whether the losses are such that `both` is `first` and `second` under these
  // weights. `known` holds the values of `losses`.
  bool Fits(absl::Span<const double> known, double first_weight,
            double second_weight) const;
  // The values of `losses`. It waits for the device.
  std::array<double, 3> Fetch() const;

  // The earlier microbatch.
  int first = 0;
  // In float64: the first's loss, the second's, and that of both.
  at::Tensor losses;
  double precision = 0;
};

class LossTrial {
 public:
  // A loss that the stage has reduced shows nothing in a trial.
  static bool IsPossible(const at::Tensor& loss, const Tensors& outputs);

  // `function` has just given `loss` for `outputs`, in the running forward.
  // This calls it on that microbatch behind the last one tried, or behind
  // itself.
  absl::StatusOr<TrialResult> Run(const LossFunction& function,
                                  const at::Tensor& loss,
                                  const Tensors& outputs);
  void Clear() { previous_.reset(); }

 private:
  struct Piece {
    int microbatch;
    Tensors outputs;
    Batch batch;
    at::Tensor loss;
  };

  static at::Tensor LossOfBoth(const LossFunction& function, const Piece& first,
                               Piece second);

  std::optional<Piece> previous_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_
