// The simulated accelerator's c10d::Backend, which treats streams as
// ProcessGroupNCCL does.

#ifndef PIPELOOM_SIM_SRC_NCCL_BACKEND_H_
#define PIPELOOM_SIM_SRC_NCCL_BACKEND_H_

#include <chrono>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "pipeloom/executor/transport.h"

namespace pipeloom::sim::internal {

// It has send, recv, their coalescing, the collectives that DDP, FSDP2 and
// DTensor use, getError, abort and shutdown. Each call runs on the stream of
// `wire`, after the caller's current stream, and Work::wait() makes the current
// stream wait for it. Tags are ignored, and `timeout` is only shown in its
// options.
c10::intrusive_ptr<c10d::Backend> MakeBackend(
    std::shared_ptr<Transport> wire,
    std::chrono::milliseconds timeout = kBackendDefaultTimeout);

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_NCCL_BACKEND_H_
