#include "pipeloom/ir/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/text.h"

namespace pipeloom {
namespace {

// For the errno of the call that has just failed.
absl::Status SystemError(const char* verb, const std::string& name) {
  const int error = errno;
  return {error == ENOENT   ? absl::StatusCode::kNotFound
          : error == EACCES ? absl::StatusCode::kPermissionDenied
                            : absl::StatusCode::kFailedPrecondition,
          absl::StrFormat("cannot %s %s: %s", verb, name,
                          std::generic_category().message(error))};
}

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

bool WriteAll(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

// The file that `path` leads to, which need not exist yet.
std::filesystem::path FollowLinks(std::filesystem::path path) {
  constexpr int kMostLinks = 40;
  for (int links = 0; links < kMostLinks; ++links) {
    std::error_code not_a_link;
    const std::filesystem::path next = read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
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

absl::Status WriteFile(std::string_view path, std::string_view bytes) {
  if (path == "-") {
    std::fflush(stdout);
    return WriteAll(STDOUT_FILENO, bytes)
               ? absl::OkStatus()
               : SystemError("write", "standard output");
  }
  const std::string name = DisplayName(path), given(path);
  struct stat old{};
  const bool exists = stat(given.c_str(), &old) == 0;
  if (!exists && errno != ENOENT) return SystemError("write", name);
  const bool in_place = exists && !S_ISREG(old.st_mode);

  static std::atomic<int> serial = 0;
  const std::filesystem::path target = FollowLinks(given);
  std::filesystem::path draft;
  int file = in_place ? open(given.c_str(), O_WRONLY | O_CLOEXEC) : -1;
  while (!in_place) {
    draft = target.parent_path() /
            absl::StrCat(".pipeloom-", getpid(), "-", serial++, ".tmp");
    file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file >= 0 || errno != EEXIST) break;
  }
  if (file < 0) return SystemError("write", name);

  // Some file systems have no permissions to keep, which is no failure.
  if (exists && !in_place) fchmod(file, old.st_mode & 0777);
  absl::Status status;
  if (!WriteAll(file, bytes) || (!in_place && fsync(file) != 0))
    status = SystemError("write", name);
  if (close(file) != 0) status.Update(SystemError("write", name));
  if (in_place) return status;
  if (status.ok() && std::rename(draft.c_str(), target.c_str()) != 0)
    status = SystemError("write", name);
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

}  // namespace pipeloom
