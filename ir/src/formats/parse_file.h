// Reads a file through its parser.

#ifndef PIPELOOM_IR_SRC_FORMATS_PARSE_FILE_H_
#define PIPELOOM_IR_SRC_FORMATS_PARSE_FILE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom {

// Fails as ReadFile() or `parse` does. Either error names the file.
template <typename T>
absl::StatusOr<T> ParseFile(std::string_view path,
                            absl::StatusOr<T> (*parse)(std::string_view),
                            int64_t max_bytes = kMaxFileBytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, max_bytes));
  absl::StatusOr<T> result = parse(bytes);
  if (!result.ok()) return WithPlace(DisplayName(path), result.status());
  return result;
}

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_FORMATS_PARSE_FILE_H_
