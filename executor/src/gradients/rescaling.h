// Finds the factor by which the trainer has multiplied all of a rank's
// gradients after a step. Ranks differ in it if each clips by its own norm.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_RESCALING_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_RESCALING_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"

namespace pipeloom::internal {

struct Rescaling {
  int64_t step;
  double factor;
};

// It never waits for the device. Methods may throw what libtorch throws.
class RescalingWatch {
 public:
  explicit RescalingWatch(Streams& streams) : streams_(streams) {}

  // At a step's end. It holds a few of the smallest gradients until Compare(),
  // since the trainer will let go of them.
  void Keep(const Account& account, int64_t step);
  // When the next call begins.
  absl::Status Compare(Audit& audit);
  // Of the latest step that `audit` has seen to. It is empty if the gradients
  // were zeroed, or were edited in any other way.
  const std::optional<Rescaling>& latest() const { return latest_; }
  void Clear() { gradients_ = samples_ = {}; }

 private:
  Streams& streams_;
  int64_t step_ = 0;
  std::optional<c10::Stream> stream_;
  Tensors gradients_;
  Tensors samples_;
  std::optional<Rescaling> latest_;
};

// Whether rounding cannot account for the difference, even in 16 bits.
bool FactorsDiffer(double a, double b);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_RESCALING_H_
