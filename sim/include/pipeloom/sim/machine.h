// A simulated accelerator, for testing stream code without a GPU.
//
// It is libtorch's PrivateUse1 device, named "sim". Tensors live in host memory
// and operators run on the CPU, but streams, events and the caching allocator
// follow CUDA's rules, and a double of NCCL follows NCCL's strictest. Races are
// found from the order that events and host waits establish, not from timing.
//
//   sim::Machine machine({.devices = 2, .seed = 7});
//   auto transports = machine.NcclTransports();  // One for each rank's thread.
//   ...
//   absl::Status verdict = machine.Check();
//
// Link or load this library before the process's first backward. Once there has
// been a Machine, libtorch takes "sim" for the process's accelerator.
//
// Left out: a strided view counts as using every byte between its ends, memory
// reached through data_ptr() is not tracked, and each device must be driven by
// one thread at a time.

#ifndef PIPELOOM_SIM_MACHINE_H_
#define PIPELOOM_SIM_MACHINE_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/executor/transports/nccl_api.h"
#include "pipeloom/sim/options.h"

namespace pipeloom::sim {

namespace internal {
class NcclDouble;
}  // namespace internal

// Some fresh devices, and what happens on them. They stay its own until it and
// its transports are gone; tensors may outlive both. Methods take devices by
// their number in this machine, from 0, and are safe from any thread.
class Machine {
 public:
  using Transports = std::vector<std::shared_ptr<Transport>>;

  // Throws if fewer than `options.devices` of the process's kNumDevices are
  // free, or if another library has taken PrivateUse1.
  explicit Machine(const MachineOptions& options = {});
  ~Machine();
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  int size() const;
  c10::Device device(int number) const;

  // The ends of a new group, whose rank i is on device `numbers[i]`. By default
  // it has every device. The first is the real NCCL transport on the double;
  // the second is the c10d transport on the accelerator's own backend, which
  // makes further ones only under the implicit launch order.
  absl::StatusOr<Transports> NcclTransports(std::vector<int> numbers = {});
  absl::StatusOr<Transports> C10dTransports(std::vector<int> numbers = {});
  // For NcclOptions::api.
  std::shared_ptr<NcclApi> nccl() const;

  // Goes on with the delays of another seed, even in the middle of a step.
  void Reseed(uint64_t seed);

  Report report() const;
  // An error that lists the races, violations and deadlocks so far, if any.
  absl::Status Check() const;
  // The most memory that has been allocated at once.
  int64_t peak_bytes(int number) const;

  // Runs all that can run, and orders whatever is issued later after it, as
  // when the ranks' threads have been joined. It never blocks, and is no host
  // wait.
  void Settle();

  // Lets `skip` calls of an NCCL function on a device succeed, and fails the
  // next: "ncclSend", "ncclRecv", "ncclAllReduce", "ncclGroupEnd",
  // "ncclCommInitRank", "ncclCommFinalize" or, on device 0, "ncclGetUniqueId".
  // Throws for any other name.
  void FailCall(int number, const std::string& function, int skip = 0);
  // The device's communicators report an asynchronous error, and their kernels
  // do not end until they are aborted.
  void InjectAsyncError(int number);
  // The same with no error anywhere, as its peers see a process that has died.
  void CutOff(int number);
  // Queries of the device's events do not return, as behind a call that is
  // stuck in the driver.
  void BlockQueries(int number);
  // While it is on, as in the capture of a CUDA graph, only a thread that has
  // asked to may query the device's events.
  void SetCapturing(int number, bool capturing);

  // Lets the kernels of LaunchEndlessKernel() end and blocked queries return,
  // as the destructor does.
  void EndEndlessKernels();

 private:
  std::shared_ptr<internal::NcclDouble> nccl_;
  const MachineOptions options_;
};

// This library is also a plug-in. Loading it with LoadPlugin() registers the
// transports "sim-nccl", the default, and "sim-c10d", on this machine of eight
// devices. They join threads, not processes. If the machine has found a fault
// when the process ends, that is printed and the exit status is 1.
Machine& PluginMachine();

// These enqueue a kernel on the current stream of a simulated `device`: one
// that takes `milliseconds` on the streams' own clock, and one that never ends.
void LaunchTimedKernel(c10::Device device, double milliseconds);
void LaunchEndlessKernel(c10::Device device);

}  // namespace pipeloom::sim

#endif  // PIPELOOM_SIM_MACHINE_H_
