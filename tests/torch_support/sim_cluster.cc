#include <memory>
#include <vector>

#include "pipeloom/sim/machine.h"
#include "tests/support/status.h"
#include "tests/torch_support/cluster.h"

namespace pipeloom::test {

Cluster SimCluster(int ranks, int seed) {
  const auto machine = std::make_shared<sim::Machine>(sim::MachineOptions{
      .devices = ranks, .seed = static_cast<uint64_t>(seed)});
  return {[=](const std::vector<int>& group) {
            return Must(machine->NcclTransports(group));
          },
          [=] { return machine->Check(); }};
}

}  // namespace pipeloom::test
