// The settings of a simulated machine, and what it finds.

#ifndef PIPELOOM_SIM_OPTIONS_H_
#define PIPELOOM_SIM_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace pipeloom::sim {

// The devices that all machines of a process have between them.
inline constexpr int kNumDevices = 32;

// When enqueued transfers run. A correct program gives the same results under
// all three.
enum class Timing {
  // Not until a host needs them to.
  kLate,
  // Every call first waits for all the device's earlier work.
  kSerial,
  // A seeded mix of early, late and serial.
  kRandom,
};

struct MachineOptions {
  int devices = 1;
  // Drives every delay. Races are found whatever it is.
  uint64_t seed = 0;
  // Left out, these two follow from the seed: any six consecutive seeds cover
  // every combination.
  std::optional<Timing> timing;
  // A send finishes without its receive, as NCCL's small ones may.
  std::optional<bool> buffered_sends;

  // Stands for NCCL_LAUNCH_ORDER_IMPLICIT=1. Without it, two communicators may
  // not have unordered operations on one device. With it, an operation does not
  // start before the one that was issued ahead of it has started.
  bool implicit_launch_order = false;
  // Communicators block in a first contact, as a trainer's own may.
  bool blocking_communicators = false;
  // An abort gives the peers an asynchronous error, as it may over a network.
  // Over NVLink they learn nothing.
  bool peers_see_abort = true;

  // Runs each `sleep` of a host that waits for another. Threads that share a
  // lock which processes would not, such as Python's, give it up here.
  std::function<void(const std::function<void()>& sleep)> around_sleep =
      [](const auto& sleep) { sleep(); };

  // Milliseconds on the streams' own clock, which timed events read.
  double operator_time = 0.01;
  double transfer_time = 0.02;
  // Added to a transfer or an all-reduce for each of its bytes.
  double byte_time = 0;
};

struct Report {
  // Uses of memory that no event or host wait puts in order.
  std::vector<std::string> races;
  // Broken rules of NCCL.
  std::vector<std::string> violations;
  // Cycles of waits.
  std::vector<std::string> deadlocks;
  // The times that a host waited for a device, or for a peer's first contact.
  int64_t host_waits = 0;
  // Blocks that were freed after recordStream, whose reuse depends on timing.
  int64_t recorded_frees = 0;
  // Events that were recorded while another device was current, on which CUDA
  // would then open a context.
  int64_t stray_records = 0;
  // The largest limit on blocks that a communicator was given, or -1 once one
  // had none.
  int max_blocks = 0;
  // Communicators that were neither destroyed nor aborted so far.
  int open_communicators = 0;
};

}  // namespace pipeloom::sim

#endif  // PIPELOOM_SIM_OPTIONS_H_
