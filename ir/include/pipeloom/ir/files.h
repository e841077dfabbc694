// Whole files in and out.

#ifndef PIPELOOM_IR_FILES_H_
#define PIPELOOM_IR_FILES_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/limits.h"

namespace pipeloom {

// Reads the file at `path`, or standard input for "-". Returns NotFound if
// there is none, and ResourceExhausted past `max_bytes`. Errors name the path.
absl::StatusOr<std::string> ReadFile(std::string_view path,
                                     int64_t max_bytes = kMaxFileBytes);

// Replaces the file at `path` in one step, so that a failure leaves the old
// one whole. Keeps its permissions, follows a symbolic link, and refuses a file
// that is read-only. "-" is standard output. A device, a pipe and the file
// behind one of this process's descriptors are streams, and are written on.
absl::Status WriteFile(std::string_view path, std::string_view bytes);

// Takes the next piece of a file.
using ByteSink = std::function<absl::Status(std::string_view)>;

struct FileToWrite {
  std::string path;
  // Gives the sink all of the file. Its error ends the writing.
  std::function<absl::Status(const ByteSink&)> produce;
};
FileToWrite FileOfBytes(std::string path, std::string bytes);

// The same for files that belong together: a failure changes none of them.
absl::Status WriteFiles(const std::vector<FileToWrite>& files);

// Adds `line` and a line end. After a torn line it starts a new one.
absl::Status AppendLine(std::string_view path, std::string_view line);

// For the start of a program, so that it loses no work and no input. Returns
// InvalidArgument if an output cannot be written, or would replace an input or
// another output. Empty paths are passed over.
absl::Status CheckOutputs(const std::vector<std::string>& outputs,
                          const std::vector<std::string>& inputs = {});

// Whether writing `output` would replace the file that `input` is read from.
bool Replaces(std::string_view output, std::string_view input);
bool IsStream(std::string_view output);

// `path` as messages show it: "<stdin>" for "-".
std::string DisplayName(std::string_view path);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_FILES_H_
