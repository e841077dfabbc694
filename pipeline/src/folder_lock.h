// Keeps other jobs out of a checkpoint folder, and shows that all ranks see it.

#ifndef PIPELOOM_PIPELINE_SRC_FOLDER_LOCK_H_
#define PIPELOOM_PIPELINE_SRC_FOLDER_LOCK_H_

#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "pipeloom/pipeline/company.h"

namespace pipeloom::internal {

class FolderLock {
 public:
  // One rank calls this. It creates the folder,
  // and leaves a new name for the run there. The lock ends with the process.
  static absl::StatusOr<std::unique_ptr<FolderLock>> Take(
      const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  // Every rank calls this. Returns that name, if they all find it.
  static absl::StatusOr<std::string> AgreeOnRun(
      const std::filesystem::path& folder, Company& company);

 private:
  FolderLock(std::string path, int file)
      : path_(std::move(path)), file_(file) {}

  std::string path_;
  int file_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_FOLDER_LOCK_H_
