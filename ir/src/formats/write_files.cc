// The half of files.h that writes.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "ir/src/formats/system_error.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

namespace fs = std::filesystem;

// A write past the limit on a file's size then fails, and does not end the
// process.
class SizeSignalBlock {
 public:
  SizeSignalBlock() {
    sigemptyset(&signal_);
    sigaddset(&signal_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signal_, &before_);
  }
  ~SizeSignalBlock() {
    const timespec at_once = {};
    sigtimedwait(&signal_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
  SizeSignalBlock(const SizeSignalBlock&) = delete;
  SizeSignalBlock& operator=(const SizeSignalBlock&) = delete;

 private:
  sigset_t signal_ = {};
  sigset_t before_ = {};
};

bool IsSameFile(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

// What the path of an output stands for.
struct Target {
  explicit Target(std::string_view given)
      : name(given == "-" ? "standard output" : DisplayName(given)),
        path(given) {
    if (given == "-") {
      descriptor = STDOUT_FILENO;
      return;
    }
    if (given.find('\0') != std::string_view::npos) {
      error = EINVAL;
      return;
    }
    if (struct stat info{}; stat(path.c_str(), &info) == 0) {
      old = info;
    } else if (errno != ENOENT) {
      error = errno;
    }
    FollowLinks();
    for (const int own : {STDOUT_FILENO, STDERR_FILENO}) {
      struct stat info{};
      if (!descriptor && old && fstat(own, &info) == 0 &&
          IsSameFile(*old, info))
        descriptor = own;
    }
  }

  bool is_stream() const {
    return descriptor || (old && !S_ISREG(old->st_mode));
  }

  // The superuser may write to anything, and still means a read-only file to
  // stay as it is.
  absl::Status Check() const {
    constexpr mode_t kWritable = S_IWUSR | S_IWGRP | S_IWOTH;
    if (descriptor) return absl::OkStatus();
    if (error != 0) return SystemError("write", name, error);
    if (old && S_ISDIR(old->st_mode)) return SystemError("write", name, EISDIR);
    if (old && access(path.c_str(), W_OK) != 0)
      return SystemError("write", name);
    struct stat info{};
    if ((old && (old->st_mode & kWritable) == 0) ||
        (!old && stat(path.parent_path().c_str(), &info) == 0 &&
         (info.st_mode & kWritable) == 0)) {
      return SystemError("write", name, EACCES);
    }
    return absl::OkStatus();
  }

  std::string name;
  // With no link in it. The file need not exist.
  fs::path path;
  std::optional<struct stat> old;
  std::optional<int> descriptor;
  int error = 0;

 private:
  void FollowLinks() {
    constexpr int kMostLinks = 40;
    std::error_code failed;
    const std::array descriptors = {
        fs::canonical("/proc/self/fd", failed),
        fs::canonical("/proc/thread-self/fd", failed)};
    for (int links = 0; links < kMostLinks; ++links) {
      const fs::path folder =
          fs::canonical(fs::absolute(path, failed).parent_path(), failed);
      if (failed) return;
      path = folder / path.filename();
      if (int number = 0; std::ranges::count(descriptors, folder) > 0 &&
                          absl::SimpleAtoi(path.filename().string(), &number)) {
        descriptor = number;
        return;
      }
      const fs::path next = read_symlink(path, failed);
      if (failed) return;
      path = folder / next;
    }
  }
};

// The new content of one output. Until Commit() a file is as it was.
class Draft {
 public:
  explicit Draft(std::string_view path) : target_(path) {}
  ~Draft() {
    if (file_ >= 0) close(file_);
    if (!path_.empty()) unlink(path_.c_str());
    if (!spare_.empty()) unlink(spare_.c_str());
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  absl::Status Open() { return Open(/*appends=*/false); }

  absl::Status Append(std::string line) {
    PIPELOOM_RETURN_IF_ERROR(Open(/*appends=*/true));
    const off_t size = target_.is_stream() ? 0 : lseek(file_, 0, SEEK_END);
    char last = '\n';
    if (size > 0 && pread(file_, &last, 1, size - 1) != 1) return Error();
    if (last != '\n') line.insert(0, "\n");
    absl::Status status = Write(line + "\n");
    // Half a line is of no use. If it stays, the next one starts afresh.
    if (!status.ok() && !target_.is_stream())
      std::ignore = ftruncate(file_, size);
    return status.ok() ? Close() : status;
  }

  absl::Status Write(std::string_view bytes) const {
    const SizeSignalBlock block;
    while (!bytes.empty()) {
      const ssize_t count = write(file_, bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) return Error();
      if (count > 0) bytes.remove_prefix(count);
    }
    return absl::OkStatus();
  }

  absl::Status Close() {
    if (!path_.empty() && fsync(file_) != 0) return Error();
    return close(std::exchange(file_, -1)) == 0 ? absl::OkStatus() : Error();
  }

  absl::Status Commit(bool may_undo) {
    if (path_.empty()) return absl::OkStatus();
    if (may_undo && target_.old) {
      spare_ = path_.string() + ".old";
      if (link(target_.path.c_str(), spare_.c_str()) != 0) spare_.clear();
    }
    if (std::rename(path_.c_str(), target_.path.c_str()) != 0) return Error();
    path_.clear();
    is_committed_ = true;
    return absl::OkStatus();
  }

  void Undo() {
    if (!is_committed_) return;
    if (!target_.old) unlink(target_.path.c_str());
    if (!spare_.empty())
      std::rename(std::exchange(spare_, {}).c_str(), target_.path.c_str());
  }

 private:
  absl::Status Error() const { return SystemError("write", target_.name); }

  absl::Status Open(bool appends) {
    PIPELOOM_RETURN_IF_ERROR(target_.Check());
    const char* const path = target_.path.c_str();
    if (target_.descriptor) {
      std::fflush(nullptr);
      file_ = fcntl(*target_.descriptor, F_DUPFD_CLOEXEC, 0);
    } else if (target_.is_stream()) {
      file_ = open(path, O_WRONLY | O_CLOEXEC);
    } else if (appends) {
      file_ = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    } else {
      OpenBeside();
    }
    return file_ >= 0 ? absl::OkStatus() : Error();
  }

  void OpenBeside() {
    static std::atomic<int> serial = 0;
    fs::path path;
    do {
      path = target_.path.parent_path() /
             absl::StrCat(".pipeloom-", getpid(), "-", serial++, ".tmp");
      file_ = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (file_ < 0 && errno == EEXIST);
    if (file_ < 0) return;
    path_ = std::move(path);
    if (!target_.old) return;
    // Not every user or file system can keep these, which is no failure.
    std::ignore = fchown(file_, target_.old->st_uid, target_.old->st_gid);
    fchmod(file_, target_.old->st_mode & 0777);
  }

  const Target target_;
  int file_ = -1;
  // Of the draft, and of a second name for the old file.
  fs::path path_;
  fs::path spare_;
  bool is_committed_ = false;
};

}  // namespace

FileToWrite FileOfBytes(std::string path, std::string bytes) {
  return {std::move(path), [bytes = std::move(bytes)](const ByteSink& sink) {
            return sink(bytes);
          }};
}

absl::Status WriteFile(std::string_view path, std::string_view bytes) {
  return WriteFiles(
      {{std::string(path), [&](const ByteSink& sink) { return sink(bytes); }}});
}

absl::Status WriteFiles(const std::vector<FileToWrite>& files) {
  std::deque<Draft> drafts;
  for (const FileToWrite& file : files) {
    Draft& draft = drafts.emplace_back(file.path);
    PIPELOOM_RETURN_IF_ERROR(draft.Open());
    PIPELOOM_RETURN_IF_ERROR(file.produce(
        [&](std::string_view bytes) { return draft.Write(bytes); }));
    PIPELOOM_RETURN_IF_ERROR(draft.Close());
  }
  for (Draft& draft : drafts) {
    absl::Status status = draft.Commit(/*may_undo=*/&draft != &drafts.back());
    if (status.ok()) continue;
    for (Draft& each : drafts) each.Undo();
    return status;
  }
  return absl::OkStatus();
}

absl::Status AppendLine(std::string_view path, std::string_view line) {
  return Draft(path).Append(std::string(line));
}

bool IsStream(std::string_view output) { return Target(output).is_stream(); }

bool Replaces(std::string_view output, std::string_view input) {
  const Target target(output);
  struct stat info{};
  return target.old && !target.is_stream() &&
         (input == "-" ? fstat(STDIN_FILENO, &info)
                       : stat(std::string(input).c_str(), &info)) == 0 &&
         IsSameFile(*target.old, info);
}

absl::Status CheckOutputs(const std::vector<std::string>& outputs,
                          const std::vector<std::string>& inputs) {
  std::vector<fs::path> taken;
  for (const std::string& output : outputs) {
    if (output.empty()) continue;
    const Target target(output);
    // Opening a pipe would wait for its reader.
    const absl::Status status =
        target.is_stream() ? target.Check() : Draft(output).Open();
    if (!status.ok()) return absl::InvalidArgumentError(status.message());
    if (target.is_stream()) continue;
    if (std::ranges::count(taken, target.path) > 0 ||
        std::ranges::any_of(inputs, [&](const std::string& input) {
          return Replaces(output, input);
        })) {
      return absl::InvalidArgumentError(
          absl::StrCat("cannot write ", target.name,
                       ": this command uses that file for something else"));
    }
    taken.push_back(target.path);
  }
  return absl::OkStatus();
}

}  // namespace pipeloom
