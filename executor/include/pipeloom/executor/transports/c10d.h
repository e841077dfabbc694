// A transport on any of PyTorch's process-group backends.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_C10D_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_C10D_H_

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom {

// On the CPU this is a host transport. On an accelerator it is a stream
// transport: it issues the backend's calls, and the waits for them, under a
// stream of its own.
//
// A lost connection is reported as Unavailable, and a peer's abort as Aborted.
// Sizes are the caller's to match: a mismatch may pass silently, hang or end
// the process. Making a host transport disarms SIGPIPE, which a write to a dead
// peer would raise. Over Gloo, Connect() gives ranks of one machine a Unix
// socket for their small messages.
class C10dTransport : public Transport {
 public:
  // For the trainer's own calls between steps. Abort() ends those too, and
  // leaves the backend unusable.
  virtual const c10::intrusive_ptr<c10d::Backend>& backend() const = 0;
};

// A backend for an accelerator may derive from this too, to answer for the
// methods of Transport that have these names. For one whose name starts with
// "nccl", NCCL itself is asked.
class C10dBackendRules {
 public:
  virtual ~C10dBackendRules() = default;
  virtual absl::Status CheckOverlap() const = 0;
  virtual void AdoptThread() const = 0;
};

struct C10dOptions {
  // Where the tensors are. An accelerator needs its index.
  c10::Device device = c10::kCPU;
  // Optional. A store that this group's ranks share with no other group, such
  // as the process group's own. With it, the peers of a rank that aborts fail
  // with its reason instead of a closed connection. A thread polls it; if the
  // store has stopped answering at teardown, that thread is left to end later.
  c10::intrusive_ptr<c10d::Store> store;
  // Each member's rank in the whole job. By default the backend is asked.
  std::vector<int> world_ranks;
  // Optional, on an accelerator, and with a store. Makes another backend of the
  // same kind for `members`, which are ranks of the whole job if those are
  // known. Their store is theirs alone. The transport then runs on backends of
  // its own, one for the group and one for each link that it opens, so they can
  // have a high priority and few blocks. It may throw.
  std::function<c10::intrusive_ptr<c10d::Backend>(
      const c10::intrusive_ptr<c10d::Store>& store, int rank,
      const std::vector<int>& members)>
      new_backend;
  // For the members to meet, when they make a backend or a host channel.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
};

// Every rank of the backend's group makes one, and all renew theirs together.
// Destroying it leaves the backend as it is. On an accelerator, one with a
// store has a host channel, and the backend's own timeout does not apply to
// work that an executor's call enqueues.
absl::StatusOr<std::shared_ptr<C10dTransport>> MakeC10dTransport(
    c10::intrusive_ptr<c10d::Backend> backend, C10dOptions options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_C10D_H_
