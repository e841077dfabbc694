// The simulated accelerator as a plug-in.

#include <cstdlib>
#include <iostream>
#include <memory>

#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/sim/machine.h"
#include "sim/src/nccl/backend_maker.h"

namespace pipeloom::sim {
namespace {

using Made = absl::StatusOr<std::shared_ptr<Transport>>;

Made MakeNccl(const TransportSetup& setup) {
  return MakeNcclTransport(setup.world(), {.device = setup.device,
                                           .ranks = setup.world_ranks,
                                           .timeout = setup.timeout,
                                           .api = PluginMachine().nccl()});
}

Made MakeC10d(const TransportSetup& setup) {
  PIPELOOM_ASSIGN_OR_RETURN(auto wire, MakeNccl(setup));
  PIPELOOM_ASSIGN_OR_RETURN(
      auto transport,
      MakeC10dTransport(internal::MakeBackend(std::move(wire)),
                        {.device = setup.device,
                         .store = setup.store,
                         .world_ranks = setup.world_ranks,
                         .new_backend = internal::BackendMaker(
                             PluginMachine().nccl(), setup.device)}));
  return transport;
}

// A program that knows nothing of the machine still gets its verdict.
void Judge() {
  const absl::Status verdict = PluginMachine().Check();
  if (verdict.ok()) return;
  std::cout.flush();
  std::cerr << "the simulated accelerator has found:\n"
            << verdict.message() << "\n";
  std::_Exit(1);
}

absl::Status Start() {
  const c10::DeviceType type = PluginMachine().device(0).type();
  std::atexit(Judge);
  PIPELOOM_RETURN_IF_ERROR(RegisterTransport({.name = "sim-nccl",
                                              .device_type = type,
                                              .make = MakeNccl,
                                              .is_default = true,
                                              .joins_threads = true}));
  return RegisterTransport({.name = "sim-c10d",
                            .device_type = type,
                            .make = MakeC10d,
                            .joins_threads = true});
}

}  // namespace

Machine& PluginMachine() {
  static auto* const machine =
      new Machine({.devices = 8, .implicit_launch_order = true});
  return *machine;
}

}  // namespace pipeloom::sim

PIPELOOM_PLUGIN() { return pipeloom::sim::Start(); }
