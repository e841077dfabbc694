// The c10d transport on an accelerator.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_STREAM_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_STREAM_H_

#include <memory>
#include <vector>

#include "executor/src/transports/c10d/c10d_base.h"

namespace pipeloom::internal {

// The options' device has an index, and `notices` may be null. May throw.
absl::StatusOr<std::shared_ptr<C10dTransport>> MakeStreamTransport(
    c10::intrusive_ptr<c10d::Backend> backend, C10dOptions options,
    std::unique_ptr<AbortNotices> notices);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_STREAM_H_
