#include "pipeloom/sim/machine.h"

#include <future>
#include <mutex>
#include <numeric>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/transports/c10d.h"
#include "pipeloom/executor/transports/nccl.h"
#include "pipeloom/ir/status_macros.h"
#include "sim/src/device/device.h"
#include "sim/src/nccl/backend_maker.h"
#include "sim/src/nccl/nccl_double.h"

namespace pipeloom::sim {
namespace {

using internal::Acquire;
using internal::Devices;
using internal::Lock;

class EndlessKernel final : public internal::Task {
 public:
  Outcome Run(internal::Op& /*op*/) override { return Outcome::kStuck; }
};

void Enqueue(c10::Device device, internal::Op op) {
  const internal::Actor stream =
      internal::ToActor(internal::CurrentStream(device));
  const Lock lock = Acquire();
  if (op.task) Devices()[stream.device].stalled = true;
  Issue(stream, std::move(op));
  Advance(Devices()[stream.device]);
}

std::shared_ptr<internal::NcclDouble> Claim(const MachineOptions& options) {
  static std::once_flag once;
  std::call_once(once, internal::RegisterHooks);
  return std::make_shared<internal::NcclDouble>(options);
}

}  // namespace

Machine::Machine(const MachineOptions& options)
    : nccl_(Claim(options)), options_(options) {}
Machine::~Machine() { EndEndlessKernels(); }

int Machine::size() const { return static_cast<int>(nccl_->devices().size()); }

c10::Device Machine::device(int number) const {
  return {internal::kSim,
          static_cast<c10::DeviceIndex>(nccl_->devices().at(number))};
}

std::shared_ptr<NcclApi> Machine::nccl() const { return nccl_; }

absl::StatusOr<Machine::Transports> Machine::NcclTransports(
    std::vector<int> numbers) {
  if (numbers.empty()) {
    numbers.resize(size());
    std::iota(numbers.begin(), numbers.end(), 0);
  }
  for (int number : numbers) {
    if (number >= 0 && number < size()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("a machine of ", size(), " has no device ", number));
  }
  NcclOptions options = {.ranks = numbers, .api = nccl_};
  // Through a store, as in a real job, so that an abort's reason travels.
  const auto store = c10::make_intrusive<c10d::HashStore>();
  // Each waits for the others.
  std::vector<std::future<absl::StatusOr<std::shared_ptr<Transport>>>> joining;
  const int ranks = static_cast<int>(numbers.size());
  for (int rank = 0; rank < ranks; ++rank) {
    options.device = device(numbers[rank]);
    joining.push_back(std::async(std::launch::async, [=, this] {
      return MakeNcclTransport(World{.store = store,
                                     .rank = numbers[rank],
                                     .size = size(),
                                     .local_rank = numbers[rank]},
                               options);
    }));
  }
  Transports transports;
  for (auto& end : joining) {
    PIPELOOM_ASSIGN_OR_RETURN(transports.emplace_back(), end.get());
  }
  return transports;
}

absl::StatusOr<Machine::Transports> Machine::C10dTransports(
    std::vector<int> numbers) {
  PIPELOOM_ASSIGN_OR_RETURN(Transports transports,
                            NcclTransports(std::move(numbers)));
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::future<absl::StatusOr<std::shared_ptr<C10dTransport>>>>
      joining;
  for (const std::shared_ptr<Transport>& wire : transports) {
    C10dOptions options = {.device = wire->device(),
                           .store = store,
                           .world_ranks = wire->world_ranks()};
    if (options_.implicit_launch_order)
      options.new_backend = internal::BackendMaker(nccl_, wire->device());
    joining.push_back(std::async(std::launch::async, MakeC10dTransport,
                                 internal::MakeBackend(wire), options));
  }
  for (size_t rank = 0; rank < joining.size(); ++rank) {
    PIPELOOM_ASSIGN_OR_RETURN(transports[rank], joining[rank].get());
  }
  return transports;
}

void Machine::Reseed(uint64_t seed) {
  MachineOptions options = options_;
  options.seed = seed;
  const internal::Shared fresh(options);
  const Lock lock = Acquire();
  nccl_->shared().options.timing = fresh.options.timing;
  nccl_->shared().options.buffered_sends = fresh.options.buffered_sends;
  nccl_->shared().random = fresh.random;
  internal::WakeHosts();
}

Report Machine::report() const {
  const Lock lock = Acquire();
  return nccl_->shared().report;
}

absl::Status Machine::Check() const {
  const Report found = report();
  std::string text;
  for (const auto& race : found.races) absl::StrAppend(&text, "\nrace: ", race);
  for (const auto& violation : found.violations) {
    absl::StrAppend(&text, "\nviolation: ", violation);
  }
  for (const auto& deadlock : found.deadlocks) {
    absl::StrAppend(&text, "\ndeadlock: ", deadlock);
  }
  return text.empty() ? absl::OkStatus() : absl::InternalError(text.substr(1));
}

int64_t Machine::peak_bytes(int number) const {
  const Lock lock = Acquire();
  return Devices()[nccl_->devices().at(number)].peak_bytes;
}

void Machine::Settle() {
  const Lock lock = Acquire();
  do {
    RunUntil(nccl_->shared(), [] { return false; });
  } while (BreakDeadlock(nccl_->shared()));
  for (int index : nccl_->devices()) {
    internal::Device& device = Devices()[index];
    for (const internal::Stream& stream : device.streams) {
      if (!stream.last || !stream.queue.empty()) continue;
      device.host_clock.Join(stream.clock);
      device.observed.Join(stream.clock);
      device.host_time = std::max(device.host_time, stream.time);
    }
  }
}

void Machine::FailCall(int number, const std::string& function, int skip) {
  nccl_->FailCall(nccl_->devices().at(number), function, skip);
}

void Machine::InjectAsyncError(int number) {
  nccl_->Stall(
      nccl_->devices().at(number),
      absl::UnavailableError("an NCCL operation failed: an injected error"));
}

void Machine::CutOff(int number) {
  nccl_->Stall(nccl_->devices().at(number), absl::OkStatus());
}

void Machine::BlockQueries(int number) {
  const Lock lock = Acquire();
  Devices()[nccl_->devices().at(number)].queries_block = true;
}

void Machine::SetCapturing(int number, bool capturing) {
  const Lock lock = Acquire();
  Devices()[nccl_->devices().at(number)].capturing = capturing;
}

void Machine::EndEndlessKernels() {
  const Lock lock = Acquire();
  for (int index : nccl_->devices()) {
    Devices()[index].queries_block = false;
    for (internal::Stream& stream : Devices()[index].streams) {
      for (const auto& op : stream.queue) {
        if (dynamic_cast<EndlessKernel*>(op->task.get())) op->cancelled = true;
      }
    }
  }
  internal::WakeHosts();
}

void LaunchTimedKernel(c10::Device device, double milliseconds) {
  Enqueue(device, {.what = "a timed kernel", .duration = milliseconds});
}

void LaunchEndlessKernel(c10::Device device) {
  Enqueue(device, {.what = "an endless kernel",
                   .task = std::make_unique<EndlessKernel>()});
}

}  // namespace pipeloom::sim
