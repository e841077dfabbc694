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

#include "pipeline/src/checkpoint_folder.h"
#include "pipeline/src/folder_lock.h"
#include "pipeline/src/module_stack.h"
#include "pipeloom/pipeline/company.h"
#include "pipeloom/pipeline/pipeline.h"

namespace pipeloom::internal {

// Pipeline describes the methods. An error on one rank is returned on all.
class Checkpointer {
 public:
  Checkpointer(const Layers& layers, int num_layers, std::string model,
               uint64_t seed, Company& company, Executor& executor,
               std::function<void(const std::string&)> say)
      : layers_(layers),
        num_layers_(num_layers),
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

  const Layers& layers_;
  const int num_layers_;
  const std::string model_;
  uint64_t seed_;
  Company& company_;
  Executor& executor_;
  const std::function<void(const std::string&)> say_;
  std::map<std::filesystem::path, Use> uses_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_PIPELINE_SRC_CHECKPOINTER_H_
