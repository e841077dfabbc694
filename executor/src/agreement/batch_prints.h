// Tells whether two ranks that each hold a whole batch hold the same one.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_BATCH_PRINTS_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_BATCH_PRINTS_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// Digests of some of the values, which are the same in every process.
struct BatchPrints {
  uint64_t inputs;
  uint64_t targets;
};

// On the CPU it takes them in every call. On an accelerator it does in the
// first, the second, the fourth and every eighth. Only the first waits for the
// device, so the others may be known a call or two later.
class BatchPrinter {
 public:
  BatchPrinter(Audit& audit, bool on_host)
      : audit_(audit), period_(on_host ? 1 : 8) {}

  // For every call. Gives those of the latest such call. They are empty until
  // known, and if the inputs or the targets are missing or are placeholders of
  // one value.
  absl::StatusOr<std::optional<BatchPrints>> See(const Call& call);

 private:
  absl::Status Take(const at::Tensor& samples, std::optional<uint64_t>& print);

  Audit& audit_;
  const uint64_t period_;
  uint64_t calls_ = 0;
  uint64_t latest_ = 0;
  std::optional<uint64_t> inputs_;
  std::optional<uint64_t> targets_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_BATCH_PRINTS_H_
