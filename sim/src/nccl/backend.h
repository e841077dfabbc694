// The simulated accelerator's c10d::Backend, which treats streams as
// ProcessGroupNCCL does.

#ifndef PIPELOOM_SIM_SRC_NCCL_BACKEND_H_
#define PIPELOOM_SIM_SRC_NCCL_BACKEND_H_

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "pipeloom/executor/transport.h"

namespace pipeloom::sim::internal {

// It has send, recv, coalescing, a summing allreduce, getError and abort. Each
// call runs on the stream of `wire`, after the caller's current stream, and
// Work::wait() makes the current stream wait for it. Tags are ignored.
c10::intrusive_ptr<c10d::Backend> MakeBackend(std::shared_ptr<Transport> wire);

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_NCCL_BACKEND_H_
