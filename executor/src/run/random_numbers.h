// Gives each forward random numbers of its own, and keeps the caller's
// generators from depending on what this rank's stages draw.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_RANDOM_NUMBERS_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_RANDOM_NUMBERS_H_

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "executor/src/run/call.h"
#include "executor/src/run/watchdog.h"

namespace pipeloom::internal {

// A seed in which every bit depends on all of `parts`.
uint64_t MixSeed(std::initializer_list<uint64_t> parts);

// The CPU's generator and the device's are each seeded from their own draw, so
// ranks that a trainer has seeded alike or apart stay so.
//
// Executors on several threads share the CPU's. Their forwards draw from it as
// it is, side by side, and only one that needs a known sequence holds it alone.
class RandomNumbers {
 public:
  RandomNumbers(c10::Device device, const ExecutorOptions& options, int replica,
                const Watchdog& watchdog);
  ~RandomNumbers();

  void Reseed(uint64_t seed) {
    if (seed_) seed_ = seed;
  }

  // Draws from the generators, and at its end puts them back to just after
  // that.
  class CallScope {
   public:
    CallScope(RandomNumbers& numbers, const Call& call);
    ~CallScope();

   private:
    RandomNumbers& numbers_;
  };

  class ForwardScope {
   public:
    // Throws if the executor fails while another rank holds the generator.
    ForwardScope(RandomNumbers& numbers, int stage, int microbatch,
                 bool is_repeated);
    ~ForwardScope();

    // For StageContext::on_layer.
    const std::function<void(int)>& on_layer() const { return on_layer_; }

   private:
    void Seed(uint64_t place) const;

    RandomNumbers& numbers_;
    const int microbatch_;
    bool seeds_cpu_ = true;
    const std::function<void(int)> on_layer_ = [this](int layer) {
      Seed(~static_cast<uint64_t>(layer));
    };
    std::shared_lock<std::shared_timed_mutex> shared_;
    std::unique_lock<std::shared_timed_mutex> exclusive_;
  };

 private:
  struct Source {
    void Save();
    void Restore() noexcept;
    void Seed(uint64_t seed);

    at::Generator generator;
    uint64_t replica = 0;
    uint64_t draw = 0;
    // What to put back, if anything.
    at::Tensor state;
  };

  std::optional<uint64_t> seed_;
  const Watchdog& watchdog_;
  Source cpu_;
  std::optional<Source> device_;
  bool cpu_is_shared_ = false;
  uint64_t step_ = 0;
  uint64_t evaluations_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_RANDOM_NUMBERS_H_
