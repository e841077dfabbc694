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
// same file system.
class Checkpoints {
 public:
  // `recipe` describes what else decides the losses, such as the batch size.
  Checkpoints(std::filesystem::path folder, const ModelFlags& model,
              std::string recipe);

  // Creates the folder if need be. Returns the step of its newest checkpoint,
  // or 0 for none. Fails if it holds those of a model of another depth.
  absl::StatusOr<int64_t> Open() const;

  // Sets the segment's weights and optimiser state. Fails for a damaged file,
  // another model or a newer version; warns of another recipe.
  absl::Status Load(int64_t step, const Segment& segment) const;

  // Removes what a killed run has left of checkpoints after `step`, lest it
  // complete one of this run's. One rank calls it before the first step.
  absl::Status DiscardAfter(int64_t step) const;

  // Writes the segment's share, and removes all that is older than the two
  // newest checkpoints.
  absl::Status Save(int64_t step, const Segment& segment) const;

 private:
  std::filesystem::path StepPath(int64_t step) const;
  std::filesystem::path LayerPath(int64_t step, int layer) const;
  // Finished or not, the newest first.
  std::vector<int64_t> Steps() const;
  bool IsFinished(int64_t step) const;
  absl::Status LoadLayer(int64_t step, const Layer& layer) const;

  std::filesystem::path folder_;
  int num_layers_;
  std::string model_;
  std::string recipe_;
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_CHECKPOINT_H_
