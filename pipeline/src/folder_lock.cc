#include "pipeline/src/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <vector>

#include "absl/strings/str_format.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

constexpr char kLockName[] = ".pipeloom.lock";

absl::Status CannotUse(const std::filesystem::path& folder,
                       const std::string& why) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "cannot keep checkpoints in %s: %s", folder.string(), why));
}

}  // namespace

absl::StatusOr<std::unique_ptr<FolderLock>> FolderLock::Take(
    const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return CannotUse(folder, error.message());
  const std::string path = (folder / kLockName).string();
  PIPELOOM_RETURN_IF_ERROR(CheckOutputs({path}));
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (file < 0)
    return CannotUse(folder, std::generic_category().message(errno));
  // Some file systems have no locks. A job that ends removes the file.
  struct stat info{};
  if ((flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
      (fstat(file, &info) == 0 && info.st_nlink == 0)) {
    close(file);
    return CannotUse(folder, "another job is using it");
  }
  std::unique_ptr<FolderLock> lock(new FolderLock(path, file));
  std::random_device random;
  const std::string run = absl::StrFormat("%08x%08x", random(), random());
  if (pwrite(file, run.data(), run.size(), 0) != std::ssize(run) ||
      fsync(file) != 0)
    return CannotUse(folder, std::generic_category().message(errno));
  return lock;
}

FolderLock::~FolderLock() {
  unlink(path_.c_str());
  close(file_);
}

absl::StatusOr<std::string> FolderLock::AgreeOnRun(
    const std::filesystem::path& folder, Company& company) {
  std::string run = ReadFile((folder / kLockName).string()).value_or("");
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> runs,
                            company.Gather(run));
  for (const std::string& each : runs) {
    if (each.empty() || each != runs[0])
      return CannotUse(folder,
                       "the ranks do not all see the same folder there; give "
                       "one on a shared file system");
  }
  return run;
}

}  // namespace pipeloom::internal
