// The accelerator hooks, with the allocators and generators behind them.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "sim/src/device/device.h"
#include "sim/src/device/memory.h"

namespace pipeloom::sim::internal {
namespace {

void CopyOnDevice(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const Actor stream = ToActor(CurrentStream());
  Lock lock = Acquire();
  const auto op = Issue(stream, {.what = "a copy of a storage"});
  for (auto [pointer, use] : {std::pair(from, Use::kRead), {to, Use::kWrite}}) {
    const Range range = Find(pointer, bytes);
    TORCH_CHECK(range.block, "a storage's memory is not on the device");
    for (const auto& task : Declare(op, range, use)) AwaitData(lock, task);
  }
  std::memcpy(to, from, bytes);
  Advance(Devices()[stream.device]);
}

class CachingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Stream stream = CurrentStream();
    if (bytes == 0) return {nullptr, stream.device()};
    const Lock lock = Acquire();
    Block* block = Allocate(ToActor(stream), bytes);
    c10::reportMemoryUsageToProfiler(block, static_cast<int64_t>(bytes), 0, 0,
                                     stream.device());
    return {block->data, block, &Delete, stream.device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    CopyOnDevice(to, from, bytes);
  }

 private:
  static void Delete(void* block) {
    c10::reportMemoryUsageToProfiler(
        block, -static_cast<int64_t>(static_cast<Block*>(block)->size), 0, 0,
        c10::Device(kSim));
    const Lock lock = Acquire();
    Free(static_cast<Block*>(block));
  }
};

// Host memory to which a copy can be asynchronous.
class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& Get() {
    static auto* const memory = new PinnedMemory;
    return *memory;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex_);
    if (data != nullptr) sizes_[reinterpret_cast<uintptr_t>(data)] = bytes;
    return {data, data, &Delete, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool Holds(const void* pointer) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const std::lock_guard lock(mutex_);
    auto found = sizes_.upper_bound(address);
    if (found == sizes_.begin()) return false;
    --found;
    return address - found->first < found->second;
  }

 private:
  static void Delete(void* data) {
    const std::lock_guard lock(Get().mutex_);
    Get().sizes_.erase(reinterpret_cast<uintptr_t>(data));
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};

// Draws what a CPU generator with the same seed would.
class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex index, at::Generator host)
      : GeneratorImpl({kSim, index},
                      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  static c10::DeviceType device_type() { return kSim; }
  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override {
    host_.set_current_seed(seed);
  }
  uint64_t current_seed() const override { return host_.current_seed(); }
  uint64_t seed() override { return host_.seed(); }
  void set_offset(uint64_t offset) override { host_.set_offset(offset); }
  uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host_.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  Generator* clone_impl() const override {
    return new Generator(device_.index(), host_.clone());
  }

  at::Generator host_;
};

at::Generator NewGenerator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(
      CurrentStream({kSim, index}).device_index(),
      at::detail::createCPUGenerator());
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kNumDevices; }
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    return true;
  }

  const at::Generator& getDefaultGenerator(
      c10::DeviceIndex index) const override {
    return DefaultGenerator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return NewGenerator(index);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return PinnedAllocator();
  }
  bool isPinnedPtr(const void* pointer) const override {
    return IsPinned(pointer);
  }
  c10::Device getDeviceFromPtr(void* pointer) const override {
    const Lock lock = Acquire();
    const Range range = Find(pointer, 0);
    TORCH_CHECK(range.block, "the pointer is not to a device's memory");
    return {kSim, static_cast<c10::DeviceIndex>(range.block->owner.device)};
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage,
                              size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

}  // namespace

c10::Allocator* DeviceAllocator() {
  static auto* const allocator = new CachingAllocator;
  return allocator;
}

c10::Allocator* PinnedAllocator() { return &PinnedMemory::Get(); }
bool IsPinned(const void* pointer) {
  return PinnedMemory::Get().Holds(pointer);
}

void ResizeStorage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "the storage is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = DeviceAllocator()->allocate(bytes);
  CopyOnDevice(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

const at::Generator& DefaultGenerator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* list = new std::vector<at::Generator>;
    for (int i = 0; i < kNumDevices; ++i) {
      list->push_back(NewGenerator(static_cast<c10::DeviceIndex>(i)));
    }
    return list;
  }();
  return (*generators)[CurrentStream({kSim, index}).device_index()];
}

at::Generator HostGenerator(const at::Generator& generator) {
  return at::check_generator<Generator>(generator)->host();
}

void RegisterHooks() {
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kSim, DeviceAllocator());
  static auto* const hooks = new Hooks;
  at::RegisterPrivateUse1HooksInterface(hooks);
}

}  // namespace pipeloom::sim::internal
