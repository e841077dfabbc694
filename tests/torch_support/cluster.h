// The machines that a test's ranks run on. Each rank is a thread.

#ifndef PIPELOOM_TESTS_TORCH_SUPPORT_CLUSTER_H_
#define PIPELOOM_TESTS_TORCH_SUPPORT_CLUSTER_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::test {

using Transports = std::vector<std::shared_ptr<Transport>>;

struct Cluster {
  // Returns the ends of a new group of these ranks.
  std::function<Transports(const std::vector<int>& ranks)> make_group;
  // Returns what went wrong that the results alone do not show, such as a race.
  std::function<absl::Status()> check = [] { return absl::OkStatus(); };
};

Cluster LocalCluster();
// Real Gloo, over loopback.
Cluster GlooCluster();
// The NCCL transport on the simulated accelerator, with a seed for its delays.
Cluster SimCluster(int ranks, int seed);

// Runs `body(rank)` for each rank on a thread of its own, and joins them.
void OnThreads(int count, const std::function<void(int)>& body);

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_TORCH_SUPPORT_CLUSTER_H_
