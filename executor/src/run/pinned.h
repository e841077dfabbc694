#ifndef PIPELOOM_EXECUTOR_SRC_RUN_PINNED_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_PINNED_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "absl/types/span.h"

namespace pipeloom::internal {

// A vector in pinned memory that may be dropped after the device has failed.
at::Tensor EmptyPinned(int64_t size, c10::ScalarType type);

// A float64 vector, for which the host does not wait.
at::Tensor FromHost(absl::Span<const double> numbers, c10::Device device);

// A float64 copy of one number, with no dimensions and no graph. The host does
// not wait for that either, if `number` is on the host or on `device`.
at::Tensor NumberOn(c10::Device device, const at::Tensor& number);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_PINNED_H_
