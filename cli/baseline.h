// The earlier versions of files, from a git revision or a folder.

#ifndef PIPELOOM_CLI_BASELINE_H_
#define PIPELOOM_CLI_BASELINE_H_

#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::cli {

class BaselineReader {
 public:
  // A revision wins over a folder of its name, which a pull request could add.
  explicit BaselineReader(std::string name) : name_(std::move(name)) {}

  // For a `source` that names a file. Returns an error if there is no such
  // revision or folder, and NotFound in the result for a file that is new.
  absl::StatusOr<Baseline> Read(const std::string& source);

 private:
  // The revision's tree in the repository of `folder`, or empty for a folder.
  absl::StatusOr<std::string> Resolve(const std::string& folder);
  absl::StatusOr<std::string> ReadOld(const std::string& file);

  std::string name_;
  std::map<std::string, std::string> trees_;
};

}  // namespace pipeloom::cli

#endif  // PIPELOOM_CLI_BASELINE_H_
