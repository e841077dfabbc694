// Controls the random numbers that one forward draws.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_RANDOM_SCOPE_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_RANDOM_SCOPE_H_

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "executor/src/run/watchdog.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// A seed in which every bit depends on all of `parts`.
uint64_t MixSeed(std::initializer_list<uint64_t> parts);

// Ranks that are threads share the CPU's generator. So every forward on the CPU
// holds a scope, and one that needs a known sequence holds it alone.
class RandomScope {
 public:
  enum class Access { kShared, kExclusive };

  // Throws if the executor fails while another rank holds the generator.
  RandomScope(c10::Device device, Access access, const Watchdog& watchdog);
  // Puts the generators back as they were before Seed() or Restore().
  ~RandomScope();

  // These need kExclusive, and cover the CPU's generator and the device's.
  Tensors Save() const;
  void Seed(uint64_t seed);
  void Restore(const Tensors& states);

 private:
  void SetStates(const Tensors& states);

  std::shared_lock<std::shared_timed_mutex> shared_;
  std::unique_lock<std::shared_timed_mutex> exclusive_;
  std::vector<at::Generator> generators_;
  Tensors original_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_RANDOM_SCOPE_H_
