// Whether a device can be used, as libtorch's accelerator hooks tell it.

#ifndef PIPELOOM_EXECUTOR_SRC_STARTUP_DEVICES_H_
#define PIPELOOM_EXECUTOR_SRC_STARTUP_DEVICES_H_

#include <c10/core/Device.h>

#include "absl/status/statusor.h"

namespace pipeloom {

// The number of devices of a type, which is 1 for the CPU. Returns Unavailable,
// saying whether the type is not built or not available, in place of 0.
// Initialises nothing.
absl::StatusOr<int> CountDevices(c10::DeviceType type);

// Checks that `device` exists, initialises its backend, and returns it with its
// index. An accelerator that has none gets `default_index`, or, if that is
// negative, the current device's.
absl::StatusOr<c10::Device> OpenDevice(c10::Device device,
                                       int default_index = -1);

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_SRC_STARTUP_DEVICES_H_
