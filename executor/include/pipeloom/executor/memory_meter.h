// Counts tensor memory, to hold a real run against its prediction.

#ifndef PIPELOOM_EXECUTOR_MEMORY_METER_H_
#define PIPELOOM_EXECUTOR_MEMORY_METER_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>

namespace pipeloom {

// Counts what this thread and its backward passes take on `device` while the
// meter exists. Tensors from before do not count. Destroy it on the thread that
// made it, after any later meter. PyTorch's profiler cannot run meanwhile.
class MemoryMeter {
 public:
  explicit MemoryMeter(c10::Device device = c10::kCPU);
  ~MemoryMeter();

  int64_t bytes() const;
  // The most since the start, or since ResetPeak().
  int64_t peak() const;
  void ResetPeak();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_MEMORY_METER_H_
