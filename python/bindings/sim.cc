// pipeloom._sim: the simulated accelerator. pipeloom._simulated builds on it.

#include <ATen/Context.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "common.h"
#include "pipeloom/executor/transport_registry.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/sim/machine.h"
#include "sim/src/device/device.h"
#include "sim/src/device/memory.h"
#include "sim/src/nccl/backend.h"

namespace pipeloom::python {
namespace {

// New transports are those of the machine that was made last.
std::mutex latest_mutex;
std::weak_ptr<NcclApi> latest_nccl;

absl::StatusOr<std::shared_ptr<Transport>> MakeSimNccl(const World& world,
                                                       NcclOptions options) {
  {
    const std::lock_guard lock(latest_mutex);
    options.api = latest_nccl.lock();
  }
  if (!options.api) {
    return absl::FailedPreconditionError("there is no simulated machine");
  }
  return MakeNcclTransport(world, std::move(options));
}

// PyTorch keeps the GIL in some calls that may wait for another rank here, such
// as an event's record.
void SleepWithoutGil(const std::function<void()>& sleep) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  sleep();
}

std::unique_ptr<sim::Machine> MakeMachine(int devices, uint64_t seed,
                                          bool implicit_launch_order) {
  auto machine = std::make_unique<sim::Machine>(
      sim::MachineOptions{.devices = devices,
                          .seed = seed,
                          .implicit_launch_order = implicit_launch_order,
                          .around_sleep = SleepWithoutGil});
  const std::lock_guard lock(latest_mutex);
  latest_nccl = machine->nccl();
  return machine;
}

// On the current device. Returns once all members have come.
c10::intrusive_ptr<c10d::Backend> MakeSimBackend(
    py::handle store, int rank, int size, std::chrono::milliseconds timeout) {
  const World world = {.store = c10::intrusive_ptr<c10d::Store>::reclaim_copy(
                           store.cast<c10d::Store*>()),
                       .rank = rank,
                       .size = size,
                       .local_rank = -1};
  auto wire =
      WithoutGil([&] { return MakeSimNccl(world, {.timeout = timeout}); });
  return sim::internal::MakeBackend(Unwrap(std::move(wire), "_executor_error"),
                                    timeout);
}

}  // namespace

PYBIND11_MODULE(_sim, module) {
  Unwrap(RegisterTransport({.name = "nccl",
                            .device_type = c10::kPrivateUse1,
                            .make =
                                [](const TransportSetup& setup) {
                                  return MakeSimNccl(
                                      setup.world(),
                                      {.device = setup.device,
                                       .ranks = setup.world_ranks,
                                       .timeout = setup.timeout});
                                },
                            .is_default = true}),
         "_executor_error");

  py::class_<sim::Report>(module, "Report")
      .def_readonly("races", &sim::Report::races)
      .def_readonly("violations", &sim::Report::violations)
      .def_readonly("deadlocks", &sim::Report::deadlocks)
      .def_readonly("host_waits", &sim::Report::host_waits)
      .def_readonly("open_communicators", &sim::Report::open_communicators);

  py::class_<sim::Machine>(module, "Machine")
      .def(py::init(&MakeMachine))
      .def("device", &sim::Machine::device)
      .def("report", &sim::Machine::report)
      .def("check", [](const sim::Machine& self) {
        Unwrap(self.Check(), "_executor_error");
      });

  module.attr("NUM_DEVICES") = sim::kNumDevices;
  module.def("make_backend", &MakeSimBackend);
  module.def("judge_frees_at_reuse", [](c10::Stream stream) {
    const sim::internal::Lock lock = sim::internal::Acquire();
    sim::internal::JudgeFreesAtReuse(sim::internal::ToActor(stream));
  });
  module.def("default_generator", [](c10::Device device) {
    return at::globalContext().defaultGenerator(device);
  });
}

}  // namespace pipeloom::python
