// The in-process transport: ranks are threads, and tensors are on the CPU.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_LOCAL_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_LOCAL_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom {

// Returns the ends of one group, in rank order. An abort reaches every rank
// with its reason, and a rank that waits for a destroyed end fails at once.
std::vector<std::shared_ptr<Transport>> MakeLocalTransports(int size);

// Runs `body` for each rank of a new group, each on a thread of its own, and
// joins them. A body that fails or throws aborts the group. Returns the error
// that came first.
absl::Status RunLocalRanks(
    int size,
    const std::function<absl::Status(std::shared_ptr<Transport>)>& body);

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_LOCAL_H_
