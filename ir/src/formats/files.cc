#include "pipeloom/ir/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "ir/src/formats/system_error.h"
#include "support/text.h"

namespace pipeloom {
namespace {

absl::StatusOr<std::string> ReadAll(int file, const std::string& name,
                                    int64_t max_bytes) {
  const auto too_large = [&] {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s is larger than the limit of %d bytes", name, max_bytes));
  };
  std::string bytes;
  if (struct stat info{}; fstat(file, &info) == 0 && S_ISREG(info.st_mode)) {
    if (info.st_size > max_bytes) return too_large();
    bytes.reserve(info.st_size);
  }
  char block[1 << 16];
  while (true) {
    const ssize_t count = read(file, block, sizeof(block));
    if (count == 0) return bytes;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("read", name);
    if (static_cast<int64_t>(bytes.size()) + count > max_bytes)
      return too_large();
    bytes.append(block, count);
  }
}

}  // namespace

std::string DisplayName(std::string_view path) {
  return path == "-" ? "<stdin>" : Printable(path);
}

absl::StatusOr<std::string> ReadFile(std::string_view path, int64_t max_bytes) {
  const std::string name = DisplayName(path);
  if (path == "-") return ReadAll(STDIN_FILENO, name, max_bytes);
  const int file = open(std::string(path).c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return SystemError("read", name);
  absl::StatusOr<std::string> bytes = ReadAll(file, name, max_bytes);
  close(file);
  return bytes;
}

}  // namespace pipeloom
