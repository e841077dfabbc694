#ifndef PIPELOOM_IR_SRC_FORMATS_SYSTEM_ERROR_H_
#define PIPELOOM_IR_SRC_FORMATS_SYSTEM_ERROR_H_

#include <cerrno>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace pipeloom {

// By default for the call that has just failed.
inline absl::Status SystemError(const char* verb, const std::string& name,
                                int error = errno) {
  return {error == ENOENT   ? absl::StatusCode::kNotFound
          : error == EACCES ? absl::StatusCode::kPermissionDenied
                            : absl::StatusCode::kFailedPrecondition,
          absl::StrFormat("cannot %s %s: %s", verb, name,
                          std::generic_category().message(error))};
}

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_FORMATS_SYSTEM_ERROR_H_
