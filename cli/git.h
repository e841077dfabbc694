// Runs git. Its arguments go to it as they are, through no shell.

#ifndef PIPELOOM_CLI_GIT_H_
#define PIPELOOM_CLI_GIT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace pipeloom::cli {

struct GitResult {
  int status = 0;
  std::string output;
  // The first line of its standard error.
  std::string complaint;
};

// Git finds its repository from `folder`, whatever a hook's environment names.
// Returns an error only if it cannot be run.
absl::StatusOr<GitResult> RunGit(const std::string& folder,
                                 const std::vector<std::string>& arguments);

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_GIT_H_
