// Checks on numbers that are on the device, with no wait for it.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_AUDIT_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_AUDIT_H_

#include <c10/core/Event.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <utility>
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
  // Starts to copy all of this call's values to the host.
  void Submit();
  // With `wait`, first waits for the device.
  absl::Status Review(bool wait);

 private:
  struct Dossier {
    std::vector<std::pair<int64_t, Judge>> judges;
    at::Tensor values;
    std::optional<c10::Event> arrived;
  };

  Streams& streams_;
  Tensors parts_;
  Dossier next_;
  std::deque<Dossier> submitted_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_AUDIT_H_
