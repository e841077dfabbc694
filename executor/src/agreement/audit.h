// Checks on numbers that are on the device, with no wait for it.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_AUDIT_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_AUDIT_H_

#include <c10/core/Event.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// At most `count` elements from all over a dense `tensor`, in float64.
at::Tensor SampleOf(const at::Tensor& tensor, int64_t count);

// Whether the two halves of `values` differ by more than `tolerance` of their
// norm. Halves with a NaN do not.
bool HalvesDiffer(absl::Span<const double> values, double tolerance);

class Audit {
 public:
  using Judge = std::function<absl::Status(absl::Span<const double>)>;

  explicit Audit(Streams& streams) : streams_(streams) {}

  // Waits for the device, and shows the float64 `values` to `judge`.
  static absl::Status Now(const at::Tensor& values, const Judge& judge);
  // Shows the float64 `values` to `judge`: at once if they or the executor are
  // on the CPU, and otherwise in the first Review() after they have arrived.
  absl::Status Require(const at::Tensor& values, Judge judge);
  // The same for a `reader` that finds no fault, and so is worth no wait.
  absl::Status Fetch(const at::Tensor& values, Judge reader);
  // A verdict that comes later names the action that was running, if any.
  void SetAction(const std::optional<Action>& action) { action_ = action; }
  // Starts to copy this call's values to the host, and says if any are to be
  // judged.
  bool Submit();
  // With `wait`, first waits for the device.
  absl::Status Review(bool wait);

 private:
  struct Check {
    int64_t count;
    Judge judge;
    std::optional<Action> action;
  };
  struct Dossier {
    std::vector<Check> checks;
    at::Tensor values;
    std::optional<c10::Event> arrived;
  };

  Streams& streams_;
  std::optional<Action> action_;
  bool has_required_ = false;
  Tensors parts_;
  Dossier next_;
  std::deque<Dossier> submitted_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_AUDIT_H_
