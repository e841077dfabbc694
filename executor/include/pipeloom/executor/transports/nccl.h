// The NCCL transport: one non-blocking communicator on one high-priority
// stream, with a group for each Post(). A link that it opens is another such.
//
// Every dtype travels, as bytes. Destroying a transport waits for its stream,
// then finalises and destroys the communicator; every rank should do so at
// about the same time. Past `close_timeout`, or after an error, it aborts.
//
// A peer's failure may go unnoticed, as it does over NVLink, until the
// executor's timeout. Only transports made from a World hear of its reason, and
// only they have a host channel.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_NCCL_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_NCCL_H_

#include <c10/core/Device.h>

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/executor/transports/nccl_api.h"
#include "pipeloom/executor/transports/world.h"

namespace pipeloom {

struct NcclOptions {
  // By default the current device; with a World, that of its local rank. No two
  // ranks of a group may share one.
  std::optional<c10::Device> device;
  // The group's members, as ranks of the whole job, in the order of their ranks
  // in the group. With a World, empty means all of it; otherwise they only
  // label records.
  std::vector<int> ranks;
  // For all ranks to meet and make the communicator.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  std::chrono::milliseconds close_timeout = std::chrono::seconds(30);
  // The most multiprocessors that a communicator's kernel takes, or 0 to leave
  // it to NCCL. A receive holds them while it waits for its data.
  int max_blocks = 8;
  // Acts as if NCCL's implicit launch order were on, as when nccl.conf sets it.
  // Without that order several communicators usually work, but may hang.
  bool allow_unordered_communicators = false;
  // By default SystemNcclApi().
  std::shared_ptr<NcclApi> api;
};

// Starts a group through the World's c10d::Store. Only its members call this,
// and those that share several groups make them in the same order.
absl::StatusOr<std::shared_ptr<Transport>> MakeNcclTransport(
    const World& world, NcclOptions options = {});

// Starts a group from an id that one process got from NewNcclUniqueId() and
// passed round. That process must live until all have joined.
absl::StatusOr<std::shared_ptr<Transport>> MakeNcclTransport(
    const NcclUniqueId& id, int rank, int size, NcclOptions options = {});
absl::StatusOr<NcclUniqueId> NewNcclUniqueId(const NcclOptions& options = {});

// Borrows the caller's ncclComm_t, which nothing else may use during a step. It
// stays the caller's to destroy, after the transport, with one exception: NCCL
// frees a communicator that is aborted. So if the transport has failed, or is
// destroyed with work that does not end, it sets `*aborted`, and the handle
// must not be used again. `aborted` must outlive the transport.
//
// Prefer a non-blocking communicator: NCCL does not promise that a blocking one
// can be aborted while a call is inside it.
absl::StatusOr<std::shared_ptr<Transport>> BorrowNcclTransport(
    NcclComm comm, bool* aborted, NcclOptions options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_NCCL_H_
