// Saves and loads a Pipeline, with all its ranks together.

#ifndef PIPELOOM_PIPELINE_SRC_CHECKPOINTER_H_
#define PIPELOOM_PIPELINE_SRC_CHECKPOINTER_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeline/src/checkpoint_folder.h"
#include "pipeline/src/folder_lock.h"
#include "pipeline/src/module_stack.h"
#include "pipeloom/pipeline/company.h"
#include "pipeloom/pipeline/pipeline.h"

namespace pipeloom::internal {

// Pipeline describes the methods. An error on one rank is returned on all.
class Checkpointer {
 public:
  Checkpointer(const Layers& layers, std::vector<int> stored_as,
               std::string model, uint64_t seed, Company& company,
               Executor& executor, std::function<void(const std::string&)> say)
      : layers_(layers),
        stored_as_(std::move(stored_as)),
        model_(std::move(model)),
        seed_(seed),
        company_(company),
        executor_(executor),
        say_(std::move(say)) {}

  // Returns this run's name.
  absl::StatusOr<std::string> Claim(const std::string& path);
  absl::Status Save(const std::string& path,
                    const torch::optim::Optimizer& optimizer,
                    const CheckpointOptions& options);
  absl::StatusOr<LoadedCheckpoint> Load(const std::string& path,
                                        torch::optim::Optimizer& optimizer,
                                        const CheckpointOptions& options);

 private:
  struct Use {
    std::unique_ptr<FolderLock> lock;
    std::string run;
    // The checkpoint there that was last saved or loaded, and its run.
    std::optional<int64_t> step;
    std::string step_run;
  };

  Use& UseOf(const std::string& path);
  CheckpointFolder FolderOf(const std::string& path,
                            const CheckpointOptions& options) const;
  absl::Status MakeRoom(const std::string& path,
                        const CheckpointFolder& folder);
  bool Continues(int layer) const {
    return layer > 0 && layer < stored_as_.size() &&
           stored_as_[layer] == stored_as_[layer - 1];
  }
  // The later pieces of a layer go by way of the folder, to the rank of its
  // first.
  absl::Status WriteParts(const CheckpointFolder& folder,
                          const torch::optim::Optimizer& optimizer);
  absl::Status WriteLayers(const CheckpointFolder& folder,
                           const torch::optim::Optimizer& optimizer,
                           const std::map<std::string, std::string>& metadata);

  const Layers& layers_;
  // As ModuleStack::stored_as().
  const std::vector<int> stored_as_;
  const std::string model_;
  uint64_t seed_;
  Company& company_;
  Executor& executor_;
  const std::function<void(const std::string&)> say_;
  std::map<std::filesystem::path, Use> uses_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_CHECKPOINTER_H_
