#ifndef PIPELOOM_EXECUTOR_SRC_RUN_PINNED_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_PINNED_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace pipeloom::internal {

// A vector in pinned memory that may be dropped after the device has failed.
at::Tensor EmptyPinned(int64_t size, c10::ScalarType type);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_PINNED_H_
