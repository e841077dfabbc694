// The simulated accelerator as libtorch sees it.

#ifndef PIPELOOM_SIM_SRC_DEVICE_DEVICE_H_
#define PIPELOOM_SIM_SRC_DEVICE_DEVICE_H_

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include "sim/src/device/runtime.h"

namespace pipeloom::sim::internal {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;

inline Actor ToActor(c10::Stream stream) {
  return {stream.device_index(), static_cast<int>(stream.id())};
}

// The calling thread's. A device with no index is the current one. Throws for a
// device that does not exist.
c10::Stream CurrentStream(c10::Device device = c10::Device(kSim));

// None of these may be called with the runtime's mutex held.
c10::Allocator* DeviceAllocator();
c10::Allocator* PinnedAllocator();
bool IsPinned(const void* pointer);
// Moves `storage` to a new allocation of `bytes`, keeping what fits.
void ResizeStorage(const c10::Storage& storage, size_t bytes);

// Names the device type "sim" and registers its hooks and allocator.
void RegisterHooks();

const at::Generator& DefaultGenerator(c10::DeviceIndex index);
// The CPU generator that draws the numbers of a simulated device's generator.
at::Generator HostGenerator(const at::Generator& generator);

}  // namespace pipeloom::sim::internal

#endif  // PIPELOOM_SIM_SRC_DEVICE_DEVICE_H_
