// Timeouts that stand for "never".

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_TIMEOUT_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_TIMEOUT_H_

#include <algorithm>
#include <chrono>

namespace pipeloom::internal {

// Cuts a caller's timeout down to what can be waited for. A longer one would
// overflow the milliseconds that poll() takes, or a clock's nanoseconds, and
// could then end at once.
constexpr std::chrono::milliseconds Bounded(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::days(24));
}

inline std::chrono::steady_clock::time_point After(
    std::chrono::milliseconds timeout) {
  return std::chrono::steady_clock::now() + Bounded(timeout);
}

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_TIMEOUT_H_
