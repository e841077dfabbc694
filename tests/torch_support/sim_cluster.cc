#include "tests/torch_support/sim_cluster.h"

#include <memory>
#include <vector>

#include "tests/support/status.h"

namespace pipeloom::test {

Cluster ClusterOn(sim::Machine& machine, Wire wire) {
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

Cluster SimCluster(int ranks, int seed) {
  const auto machine = std::make_shared<sim::Machine>(sim::MachineOptions{
      .devices = ranks, .seed = static_cast<uint64_t>(seed)});
  Cluster cluster = ClusterOn(*machine);
  // The cluster keeps its machine.
  cluster.check = [machine, check = cluster.check] { return check(); };
  return cluster;
}

}  // namespace pipeloom::test
