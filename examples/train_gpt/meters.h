// Time and memory, on whichever device.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_METERS_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_METERS_H_

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

namespace gpt {

// Waits for the device's current stream, and returns the time in seconds.
inline double SynchronizedTime(c10::Device device) {
  if (!device.is_cpu()) {
    c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
  }
  return std::chrono::duration<double>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

// Counts the tensor memory that this thread and its backward passes take while
// the meter exists. Tensors from before must outlive it.
class MemoryMeter {
 public:
  int64_t bytes() const { return counter_->bytes; }

 private:
  struct Counter : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void* /*pointer*/, int64_t change,
                           size_t /*allocated*/, size_t /*reserved*/,
                           c10::Device /*device*/) override {
      bytes += change;
    }
    bool memoryProfilingEnabled() const override { return true; }

    std::atomic<int64_t> bytes = 0;
  };

  std::shared_ptr<Counter> counter_ = std::make_shared<Counter>();
  c10::DebugInfoGuard guard_{c10::DebugInfoKind::PROFILER_STATE, counter_};
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_METERS_H_
