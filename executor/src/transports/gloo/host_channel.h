// The host channel of a stream transport whose ranks share a store.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_GLOO_HOST_CHANNEL_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_GLOO_HOST_CHANNEL_H_

#include <chrono>
#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// Joins the ranks of `group` over Gloo, which stays on loopback if it can.
absl::StatusOr<std::shared_ptr<Transport>> OpenGlooBeside(
    const Transport& group, const c10::intrusive_ptr<c10d::Store>& store,
    std::chrono::milliseconds timeout);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_GLOO_HOST_CHANNEL_H_
