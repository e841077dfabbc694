// A cluster on a simulated machine that the test itself holds.

#ifndef PIPELOOM_TESTS_TORCH_SUPPORT_SIM_CLUSTER_H_
#define PIPELOOM_TESTS_TORCH_SUPPORT_SIM_CLUSTER_H_

#include "pipeloom/sim/machine.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom::test {

// A sweep gives each seed a step of its own, and starts afresh after this many.
inline constexpr int kSeedsPerStart = 25;

enum class Wire { kNccl, kC10d };

// The machine's devices as a cluster, whose check also wants every communicator
// closed.
Cluster ClusterOn(sim::Machine& machine, Wire wire = Wire::kNccl);

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_TORCH_SUPPORT_SIM_CLUSTER_H_
