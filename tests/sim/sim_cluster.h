#ifndef PIPELOOM_TESTS_SIM_SIM_CLUSTER_H_
#define PIPELOOM_TESTS_SIM_SIM_CLUSTER_H_

#include <vector>

#include "absl/status/status.h"
#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom::test {

// A sweep gives each seed a step of its own, and starts afresh after this many.
inline constexpr int kSeedsPerStart = 25;

enum class Wire { kNccl, kC10d };

// The machine's devices as a cluster, whose check also wants every communicator
// closed.
inline Cluster ClusterOn(sim::Machine& machine, Wire wire = Wire::kNccl) {
  return {[&machine, wire](const std::vector<int>& ranks) {
            return Must(wire == Wire::kNccl ? machine.NcclTransports(ranks)
                                            : machine.C10dTransports(ranks));
          },
          [&machine] {
            return machine.report().open_communicators == 0
                       ? machine.Check()
                       : absl::InternalError("a communicator was left open");
          }};
}

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_SIM_SIM_CLUSTER_H_
