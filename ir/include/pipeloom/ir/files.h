// Whole files in and out.

#ifndef PIPELOOM_IR_FILES_H_
#define PIPELOOM_IR_FILES_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/limits.h"

namespace pipeloom {

// Reads the file at `path`, or standard input for "-". Returns NotFound if
// there is none, and ResourceExhausted past `max_bytes`. Errors name the path.
absl::StatusOr<std::string> ReadFile(std::string_view path,
                                     int64_t max_bytes = kMaxFileBytes);

// Replaces the file at `path` in one step, so that a failure leaves the old
// one whole. Keeps its permissions, and follows a symbolic link. "-" is
// standard output; a device or a pipe is written in place.
absl::Status WriteFile(std::string_view path, std::string_view bytes);

// `path` as messages show it: "<stdin>" for "-".
std::string DisplayName(std::string_view path);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_FILES_H_
