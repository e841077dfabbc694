// The earlier versions of files, from a git revision or a folder.

#ifndef PIPELOOM_CLI_BASELINE_H_
#define PIPELOOM_CLI_BASELINE_H_

#include <string>

#include "absl/status/statusor.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::cli {

// For a `source` that names a file. A revision wins over a folder of its
// `name`, which a pull request could add. Returns an error if there is neither,
// and NotFound in the result for a file that is new.
absl::StatusOr<Baseline> ReadBaseline(const std::string& name,
                                      const std::string& source);

// What any `file` held there. NotFound if it is new.
absl::StatusOr<std::string> ReadOld(const std::string& name,
                                    const std::string& file);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_BASELINE_H_
