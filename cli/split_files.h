// The two files that `tune --layers` writes beside a schedule.

#ifndef PIPELOOM_CLI_SPLIT_FILES_H_
#define PIPELOOM_CLI_SPLIT_FILES_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace pipeloom::cli {

struct SplitFiles {
  std::string ranges;
  std::string costs;
};

std::string RangesBeside(const std::string& schedule);

// Those to write with `schedule`, if it `has_split` and is no stream. Returns
// InvalidArgument if that would replace a file of another kind, or leave a
// schedule beside another run's. `costs_input` is the file of --costs.
absl::StatusOr<std::optional<SplitFiles>> FindSplitFiles(
    const std::string& schedule, bool has_split,
    const std::string& costs_input);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_SPLIT_FILES_H_
