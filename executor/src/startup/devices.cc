#include "executor/src/startup/devices.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <string>

#include "absl/strings/str_format.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {

absl::StatusOr<int> CountDevices(c10::DeviceType type) {
  if (type == c10::kCPU) return 1;
  const auto unavailable = [&](const char* why) {
    return absl::UnavailableError(
        absl::StrFormat("the device type %s %s", c10::Device(type).str(), why));
  };
  return Catching([&]() -> absl::StatusOr<int> {
    if (type == c10::kPrivateUse1 && !at::isPrivateUse1HooksRegistered()) {
      return unavailable("has no hooks; load its plug-in first");
    }
    const auto& hooks = at::globalContext().getAcceleratorHooksInterface(type);
    if (!hooks.isBuilt()) return unavailable("is not built into this libtorch");
    const int count = hooks.isAvailable() ? hooks.deviceCount() : 0;
    if (count > 0) return count;
    return unavailable("is built, but finds no device or no driver");
  });
}

absl::StatusOr<c10::Device> OpenDevice(c10::Device device, int default_index) {
  if (device.is_cpu()) return c10::Device(c10::kCPU);
  PIPELOOM_ASSIGN_OR_RETURN(const int count, CountDevices(device.type()));
  return Catching([&]() -> absl::StatusOr<c10::Device> {
    int index = device.has_index() ? device.index() : default_index;
    if (index >= count) {
      return absl::InvalidArgumentError(
          absl::StrFormat("there is no %s:%d; this machine has %d of that type",
                          c10::Device(device.type()).str(), index, count));
    }
    at::globalContext().lazyInitDevice(device.type());
    if (index < 0) {
      return c10::impl::VirtualGuardImpl(device.type()).getDevice();
    }
    return c10::Device(device.type(), static_cast<c10::DeviceIndex>(index));
  });
}

}  // namespace pipeloom
