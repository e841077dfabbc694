// Finds out whether a peer is on this machine, and gets a socket to it.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_NEIGHBOURS_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_NEIGHBOURS_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "executor/src/transports/local_socket.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// Both ranks call this, and `move` finishes one transfer between them. Both get
// null if they are apart, or if either has PIPELOOM_LOCAL_SOCKETS=0. Transports
// of one origin() share their sockets, as they share the group's connections,
// so ranks that call different executors still hear of it.
absl::StatusOr<std::shared_ptr<LocalSocket>> GreetNeighbour(
    const Transport& transport, int peer,
    const std::function<absl::Status(const Transfer&)>& move);

// Shuts the sockets of all transports of this one's origin().
void ShutNeighbours(const Transport& transport);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_NEIGHBOURS_H_
