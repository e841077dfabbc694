// The ranks with which one has links.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_PEERS_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_PEERS_H_

#include <set>

#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

inline std::set<int> PeersOf(int rank, absl::Span<const Link> links) {
  std::set<int> peers;
  for (const Link& link : links) {
    if (link.source == rank) peers.insert(link.destination);
    if (link.destination == rank) peers.insert(link.source);
  }
  peers.erase(rank);
  return peers;
}

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_PEERS_H_
