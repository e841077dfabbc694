// Checkpoints that know nothing of stages or ranks.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_CHECKPOINT_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "examples/train_gpt/flags.h"
#include "examples/train_gpt/model.h"

namespace gpt {

// A checkpoint is a folder with a file for each layer, which the rank that runs
// the layer puts there in one step. It counts once it has all its files, so it
// appears atomically without the ranks exchanging a word. They must all see the
// same folder, which FolderLock proves.
class Checkpoints {
 public:
  // `recipe` describes what else decides the losses, such as the batch size.
  Checkpoints(const Flags& flags, std::string recipe);

  // Returns the step of the folder's newest checkpoint, or 0 for none. Fails if
  // that mixes runs, has another recipe that was not asked for, or is of a
  // model of another depth.
  absl::StatusOr<int64_t> Open() const;

  // Sets the segment's weights and optimiser state. Fails for a damaged file,
  // another model or a newer version.
  absl::Status Load(int64_t step, const Segment& segment) const;

  // Removes what a killed run has left of a checkpoint after `step`. One rank
  // calls it before the first step.
  absl::Status DiscardAfter(int64_t step) const;

  // Writes the segment's share under the name of this `run`, and removes the
  // checkpoints before the two newest.
  absl::Status Save(int64_t step, const Segment& segment,
                    const std::string& run) const;

 private:
  std::filesystem::path StepPath(int64_t step) const;
  std::filesystem::path LayerPath(int64_t step, int layer) const;
  // Finished or not, the newest first.
  std::vector<int64_t> Steps() const;
  bool IsFinished(int64_t step) const;
  // The files of that step which this program has written for this model.
  std::vector<std::filesystem::path> OwnFiles(int64_t step) const;
  absl::Status Remove(int64_t step) const;
  absl::Status CheckOrigin(int64_t step) const;
  absl::Status LoadLayer(int64_t step, const Layer& layer) const;

  std::filesystem::path folder_;
  int num_layers_;
  std::string model_;
  std::string recipe_;
  bool may_change_recipe_;
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_CHECKPOINT_H_
