// Turns exceptions into a Status, at the library's edge.

#ifndef PIPELOOM_EXECUTOR_CATCH_H_
#define PIPELOOM_EXECUTOR_CATCH_H_

#include <c10/util/Exception.h>

#include <exception>

#include "absl/status/status.h"

namespace pipeloom {

// Returns what `body` does, a Status or a StatusOr, or Unknown with the message
// of what it throws.
template <typename Body>
auto Catching(Body&& body) -> decltype(body()) {
  try {
    return body();
  } catch (const c10::Error& error) {
    return absl::UnknownError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  } catch (...) {
    return absl::UnknownError("an exception that is no std::exception");
  }
}

// Runs `body`, for clean-up whose failure nobody can act on.
template <typename Body>
void IgnoringErrors(Body&& body) {
  Catching([&] {
    body();
    return absl::OkStatus();
  }).IgnoreError();
}

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_CATCH_H_
