// Time, on whichever device.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_METERS_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_METERS_H_

#include <c10/core/Device.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>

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

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_METERS_H_
