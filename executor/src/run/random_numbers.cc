#include "executor/src/run/random_numbers.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <stdexcept>
#include <thread>

#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

std::shared_timed_mutex& CpuGeneratorMutex() {
  static auto* const mutex = new std::shared_timed_mutex;
  return *mutex;
}

template <typename Lock>
void Acquire(Lock& lock, const Watchdog& watchdog) {
  lock = Lock(CpuGeneratorMutex(), std::try_to_lock);
  while (!lock.owns_lock() &&
         !lock.try_lock_until(std::chrono::system_clock::now() +
                              std::chrono::milliseconds(50))) {
    if (watchdog.failed())
      throw std::runtime_error(
          "another rank's forward holds the random generator");
  }
}

// Notes that `user` runs on this thread, or that it has ended. Returns whether
// any runs on another.
bool NoteThread(const void* user, bool has_ended = false) {
  struct Users {
    std::mutex mutex;
    std::map<const void*, std::thread::id> threads;
  };
  static auto* const users = new Users;
  const std::lock_guard lock(users->mutex);
  users->threads[user] = std::this_thread::get_id();
  if (has_ended) users->threads.erase(user);
  return std::ranges::any_of(users->threads, [](const auto& entry) {
    return entry.second != std::this_thread::get_id();
  });
}

}  // namespace

// SplitMix64's finaliser, applied after each part.
uint64_t MixSeed(std::initializer_list<uint64_t> parts) {
  uint64_t state = 0;
  for (uint64_t part : parts) {
    state = (state ^ part) + 0x9e3779b97f4a7c15;
    state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
    state = (state ^ (state >> 27)) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return state;
}

void RandomNumbers::Source::Save() {
  const std::lock_guard lock(generator.mutex());
  state = generator.get_state();
}

void RandomNumbers::Source::Restore() noexcept {
  if (!state.defined()) return;
  // This can fail only on a broken device, whose next use says so.
  IgnoringErrors([&] {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(std::exchange(state, {}));
  });
}

void RandomNumbers::Source::Seed(uint64_t seed) {
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

RandomNumbers::RandomNumbers(c10::Device device, const ExecutorOptions& options,
                             int replica, const Watchdog& watchdog)
    : seed_(options.seed),
      watchdog_(watchdog),
      cpu_{at::globalContext().defaultGenerator(at::kCPU),
           static_cast<uint64_t>(replica)} {
  if (!device.is_cpu()) {
    device_ =
        Source{at::globalContext().defaultGenerator(device), cpu_.replica};
    // The host's numbers may choose the layers to run, as in LayerDrop, and
    // with them the collectives of replicas that share their weights.
    if (std::ranges::any_of(options.stage_groups, [](const StageGroup& group) {
          return group.replicas && !group.only_reduces;
        })) {
      cpu_.replica = 0;
    }
  }
  NoteThread(this);
}

RandomNumbers::~RandomNumbers() { NoteThread(this, /*has_ended=*/true); }

RandomNumbers::CallScope::CallScope(RandomNumbers& numbers, const Call& call)
    : numbers_(numbers) {
  Source& cpu = numbers.cpu_;
  std::optional<Source>& device = numbers.device_;
  numbers.cpu_is_shared_ = NoteThread(&numbers);
  if (numbers.seed_) {
    numbers.step_ = call.step;
    numbers.evaluations_ = call.is_step ? 0 : numbers.evaluations_ + 1;
    cpu.draw = call.is_step ? *numbers.seed_
                            : MixSeed({*numbers.seed_, numbers.evaluations_});
    if (device) device->draw = cpu.draw;
  } else {
    std::shared_lock<std::shared_timed_mutex> shared;
    Acquire(shared, numbers.watchdog_);
    const std::lock_guard lock(cpu.generator.mutex());
    cpu.draw = cpu.generator.get<at::CPUGeneratorImpl>()->random64();
  }
  if (!numbers.cpu_is_shared_) cpu.Save();
  if (!device) return;
  device->Save();
  if (numbers.seed_) return;
  // The host cannot ask a device for a number, but it does hold the state.
  device->draw = 0;
  const uint8_t* bytes = device->state.const_data_ptr<uint8_t>();
  for (const uint8_t byte : absl::MakeSpan(bytes, device->state.numel()))
    device->draw = MixSeed({device->draw, byte});
  device->Seed(device->draw);
  device->Save();
}

RandomNumbers::CallScope::~CallScope() {
  numbers_.cpu_.Restore();
  if (numbers_.device_) numbers_.device_->Restore();
}

RandomNumbers::ForwardScope::ForwardScope(RandomNumbers& numbers, int stage,
                                          int microbatch, bool is_repeated)
    : numbers_(numbers), microbatch_(microbatch) {
  if (numbers.cpu_is_shared_) {
    seeds_cpu_ = is_repeated || numbers.seed_;
    // A forward on a device may wait for another rank's, in a collective.
    if (!numbers.device_) {
      seeds_cpu_ ? Acquire(exclusive_, numbers.watchdog_)
                 : Acquire(shared_, numbers.watchdog_);
    }
    if (seeds_cpu_) numbers.cpu_.Save();
  }
  Seed(stage);
}

void RandomNumbers::ForwardScope::Seed(uint64_t place) const {
  const auto seed = [&](Source& source) {
    source.Seed(MixSeed({source.draw, source.replica, numbers_.step_, place,
                         static_cast<uint64_t>(microbatch_)}));
  };
  if (numbers_.device_) seed(*numbers_.device_);
  if (seeds_cpu_) seed(numbers_.cpu_);
}

RandomNumbers::ForwardScope::~ForwardScope() {
  if (numbers_.cpu_is_shared_) numbers_.cpu_.Restore();
}

}  // namespace pipeloom::internal
