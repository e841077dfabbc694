// Checkpoints that know nothing of stages or ranks.

#ifndef PIPELOOM_PIPELINE_SRC_CHECKPOINT_FOLDER_H_
#define PIPELOOM_PIPELINE_SRC_CHECKPOINT_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeline/src/tensor_file.h"

namespace pipeloom::internal {

// A checkpoint is a folder with a file for each layer, which the rank that runs
// the layer puts there in one step. It counts once it has all its files, so it
// appears atomically.
class CheckpointFolder {
 public:
  CheckpointFolder(std::filesystem::path folder, int num_layers,
                   std::string model);

  // The step of the newest checkpoint. Fails if that mixes runs, or is of a
  // model of another depth.
  absl::StatusOr<std::optional<int64_t>> Newest() const;

  // Fails for a damaged file, another model or a newer version.
  absl::StatusOr<TensorFile> Read(int64_t step, int layer) const;
  absl::Status Write(int64_t step, int layer, TensorFile file) const;
  // For a file that one rank hands to another. Taking it removes it.
  absl::Status WritePart(int64_t step, int number,
                         const TensorFile& file) const;
  absl::StatusOr<TensorFile> TakePart(int64_t step, int number) const;

  // Removes what killed runs have left of checkpoints after `step`, and returns
  // their folders.
  absl::StatusOr<std::vector<std::string>> DiscardAfter(int64_t step) const;
  void KeepNewest(int count) const;

  std::filesystem::path LayerPath(int64_t step, int layer) const;

 private:
  std::filesystem::path StepPath(int64_t step) const;
  std::filesystem::path PartPath(int64_t step, int number) const;
  // Finished or not, the newest first.
  std::vector<int64_t> Steps() const;
  bool IsFinished(int64_t step) const;
  // The files of that step which were written for this model.
  std::vector<std::filesystem::path> OwnFiles(int64_t step) const;
  absl::Status Remove(int64_t step) const;
  absl::Status CheckOrigin(int64_t step) const;

  std::filesystem::path folder_;
  int num_layers_;
  std::string model_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_CHECKPOINT_FOLDER_H_
