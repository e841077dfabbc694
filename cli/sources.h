// Validates what an argument of `pipeloom validate` names.

#ifndef PIPELOOM_CLI_SOURCES_H_
#define PIPELOOM_CLI_SOURCES_H_

#include <string>

#include "absl/status/statusor.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::cli {

// `baseline` may be empty. Only its failure is an error, and not a finding.
absl::StatusOr<Validation> ValidateSource(const std::string& source,
                                          ValidateOptions options,
                                          const std::string& baseline);

// For files that were picked by their endings. The first tells a whole file
// that is not meant as a schedule. The second gives a pattern the expected
// size, or else a small one that it takes.
bool IsAnotherKindOfFile(const std::string& path);
absl::StatusOr<Validation> ValidateAnyFile(const std::string& path,
                                           const ValidateOptions& options,
                                           const std::string& baseline);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_SOURCES_H_
