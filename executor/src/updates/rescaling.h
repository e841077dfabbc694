// Finds the factor by which the trainer has multiplied all of a rank's
// gradients after a step. Ranks differ in it if each clips by its own norm.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_RESCALING_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_RESCALING_H_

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

// A few elements of a few of the smallest gradients. It never waits for the
// device. Methods may throw what libtorch throws.
class GradientSamples {
 public:
  // At the end of `step`. It holds those gradients, since the trainer will let
  // go of them.
  GradientSamples(const Account& account, const Tensors& weights, int64_t step,
                  Streams& streams);

  // Before an update with `gradients`, after which they may be zeroed in place.
  // Returns whether they are among them.
  bool TakeAgainIfAmong(const Tensors& gradients);
  // When the next call begins. Once `audit` has seen to it, `found` is set, or
  // is empty if the gradients were zeroed or edited in any other way.
  absl::Status Compare(Audit& audit, std::optional<Rescaling>& found);

 private:
  void TakeAgain();

  int64_t step_;
  std::optional<c10::Stream> stream_;
  Tensors gradients_;
  Tensors before_;
  Tensors after_;
};

// Whether rounding cannot account for the difference, even in 16 bits.
bool FactorsDiffer(double a, double b);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_RESCALING_H_
