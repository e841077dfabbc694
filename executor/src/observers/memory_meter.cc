#include "pipeloom/executor/memory_meter.h"

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <algorithm>
#include <mutex>

#include "absl/container/flat_hash_map.h"

namespace pipeloom {
namespace internal {

namespace profiling = torch::profiler::impl;

// The allocators report to whatever stands in the profiler's place, and PyTorch
// takes that for a profiler. This is one that is off.
struct AllocationCounter final : profiling::ProfilerStateBase {
  explicit AllocationCounter(c10::Device device)
      : ProfilerStateBase(
            profiling::ProfilerConfig(profiling::ProfilerState::Disabled)),
        device(device) {}

  bool memoryProfilingEnabled() const override { return true; }
  profiling::ActiveProfilerType profilerType() override {
    return profiling::ActiveProfilerType::NONE;
  }
  void reportMemoryUsage(void* pointer, int64_t change, size_t /*allocated*/,
                         size_t /*reserved*/, c10::Device where) override {
    if (where.type() != device.type()) return;
    const std::lock_guard lock(mutex);
    // A block that is handed out again was freed on some other thread.
    if (const auto earlier = blocks.extract(pointer)) bytes -= earlier.mapped();
    if (change <= 0) return;
    blocks[pointer] = change;
    peak = std::max(peak, bytes += change);
  }

  const c10::Device device;
  std::mutex mutex;
  absl::flat_hash_map<void*, int64_t> blocks;
  int64_t bytes = 0;
  int64_t peak = 0;
};

}  // namespace internal

struct MemoryMeter::State {
  explicit State(c10::Device device)
      : counter(std::make_shared<internal::AllocationCounter>(device)),
        guard(c10::DebugInfoKind::PROFILER_STATE, counter) {}

  std::shared_ptr<internal::AllocationCounter> counter;
  c10::DebugInfoGuard guard;
};

MemoryMeter::MemoryMeter(c10::Device device)
    : state_(std::make_unique<State>(device)) {}
MemoryMeter::~MemoryMeter() = default;

int64_t MemoryMeter::bytes() const {
  const std::lock_guard lock(state_->counter->mutex);
  return state_->counter->bytes;
}

int64_t MemoryMeter::peak() const {
  const std::lock_guard lock(state_->counter->mutex);
  return state_->counter->peak;
}

void MemoryMeter::ResetPeak() {
  const std::lock_guard lock(state_->counter->mutex);
  state_->counter->peak = state_->counter->bytes;
}

}  // namespace pipeloom
