#include "executor/src/run/random_scope.h"

#include <ATen/Context.h>

#include <chrono>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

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

RandomScope::RandomScope(c10::Device device, Access access,
                         const Watchdog& watchdog) {
  if (access == Access::kShared) {
    if (device.is_cpu()) Acquire(shared_, watchdog);
    return;
  }
  generators_.push_back(at::globalContext().defaultGenerator(at::kCPU));
  if (device.is_cpu()) {
    Acquire(exclusive_, watchdog);
  } else {
    generators_.push_back(at::globalContext().defaultGenerator(device));
  }
}

RandomScope::~RandomScope() {
  // This can fail only on a broken device, whose next use says so.
  Catching([&] {
    SetStates(original_);
    return absl::OkStatus();
  }).IgnoreError();
}

Tensors RandomScope::Save() const {
  Tensors states;
  for (at::Generator generator : generators_) {
    const std::lock_guard lock(generator.mutex());
    states.push_back(generator.get_state());
  }
  return states;
}

void RandomScope::Seed(uint64_t seed) {
  if (original_.empty()) original_ = Save();
  for (at::Generator& generator : generators_) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

void RandomScope::Restore(const Tensors& states) {
  if (original_.empty()) original_ = Save();
  SetStates(states);
}

void RandomScope::SetStates(const Tensors& states) {
  for (int index = 0; index < states.size(); ++index) {
    const std::lock_guard lock(generators_[index].mutex());
    generators_[index].set_state(states[index]);
  }
}

}  // namespace pipeloom::internal
