// Tells whether two ranks that each hold a whole batch hold the same one.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_BATCH_PRINTS_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_BATCH_PRINTS_H_

#include <cstdint>
#include <optional>

#include "executor/src/run/call.h"

namespace pipeloom::internal {

// Digests of some of the values, which are the same in every process.
struct BatchPrints {
  uint64_t inputs;
  uint64_t targets;
};

// Empty if the inputs or the targets are missing, are placeholders of one
// value, or are on a device that it may not wait for.
std::optional<BatchPrints> PrintsOf(const Call& call, bool may_wait);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_BATCH_PRINTS_H_
