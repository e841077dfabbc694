// Transports between processes, on Gloo. Tensors are on the CPU.

#ifndef PIPELOOM_EXECUTOR_TRANSPORTS_GLOO_H_
#define PIPELOOM_EXECUTOR_TRANSPORTS_GLOO_H_

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/world.h"

namespace pipeloom {

struct GlooOptions {
  // The group's members, as ranks of the world, in the order of their ranks in
  // the group. Empty means the whole world.
  std::vector<int> ranks;
  // For meeting and connecting, and for the trainer's own calls on backend().
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  // The network interface. The default is the first in $GLOO_SOCKET_IFNAME;
  // else loopback on a single host; else the address of this host's name.
  std::string interface;
};

// Connects a new group. Only its members call this, and those that share
// several groups make them in the same order. It may be called again for the
// same ranks, as after a failure.
//
// The reason for an abort travels over the connections themselves, and a peer
// reads it when it next talks to a rank that has aborted.
//
// Ranks may destroy their ends at different times: each first sees its messages
// delivered, and then closes backend() too.
absl::StatusOr<std::shared_ptr<C10dTransport>> MakeGlooTransport(
    const World& world, const GlooOptions& options = {});

// The same, in the World that WorldFromEnvironment() gives.
absl::StatusOr<std::shared_ptr<C10dTransport>> MakeGlooTransport(
    const GlooOptions& options = {});

// Puts the I/O threads of all Gloo groups that this process has now, the
// trainer's own included, under SCHED_BATCH. Returns how many it has changed;
// one with another policy than the default is left alone.
//
// Such a thread spins while a connection's lock is taken. Where cores are few
// it preempts the thread that is posting a message, and then spins for a whole
// time slice. Under SCHED_BATCH it keeps its share of the CPU, and preempts
// nobody. pipeloom never calls this by itself.
int StopGlooPreempting();

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_TRANSPORTS_GLOO_H_
