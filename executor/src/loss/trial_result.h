// Whether the loss of two microbatches is a weighted sum of their own losses,
// in its value and in its gradients.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_TRIAL_RESULT_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_TRIAL_RESULT_H_

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "executor/src/autograd/gradients_aside.h"
#include "executor/src/loss/op_watch.h"
#include "executor/src/loss/returned_metrics.h"

namespace pipeloom::internal {

// What one call of the loss function gave.
struct TrialLoss {
  // `outputs` are the leaves that the call took, and `first_node` is its first.
  // It `has_rounded` if an operator of it gave 16 bits.
  static TrialLoss Of(const at::Tensor& loss, const Tensors& outputs,
                      uint64_t first_node, bool has_rounded);

  // In float64, as is the next.
  at::Tensor value;
  // How far it would move if every output moved by 1.
  at::Tensor reach;
  GradientsAside gradients;
  // The relative errors of the value and of the gradients.
  double precision = 0;
  double gradient_precision = 0;
  Recipe recipe;
  // How often it has divided by a statistic.
  int num_divisions = 0;
  // Those that it has returned beside the loss.
  std::map<std::string, Returned> metrics;
};

// In rising order.
enum class Fit {
  kBad,
  // The values differ by no more than rounding could, if their terms cancel.
  kNearly,
  kWell,
  // An empty microbatch shows nothing, and nor does an overflow.
  kUnknown,
};

// Reads the figures of one comparison, once they are on the host.
struct TrialJudge {
  Fit FitOf(absl::Span<const double> figures) const;
  // How the function behaves, for figures that fit badly.
  std::string Describe(absl::Span<const double> figures) const;

  std::array<int, 2> microbatches;
  bool is_made_up;
  double precision;
  // For each leaf.
  std::vector<double> gradient_precisions;
  // Whether a value is no evidence if it is all but 0.
  bool forgives_small;

 private:
  Fit FitOfValues(absl::Span<const double> figures) const;
  // The greatest relative error of a gradient that does not fit, or 0.
  double GradientError(absl::Span<const double> figures) const;
};

struct TrialResult {
  // Holds `both` against the `parts` under two float64 `weights`. The figures
  // are in float64, on the device.
  std::pair<at::Tensor, TrialJudge> Compare(const at::Tensor& weights) const;

  std::array<int, 2> microbatches;
  // The first is no microbatch of the trainer's.
  bool is_made_up;
  std::array<TrialLoss, 2> parts;
  TrialLoss both;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_TRIAL_RESULT_H_
