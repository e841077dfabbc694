// A whole model of torch::nn modules, on a pipeline that is chosen for it.

#ifndef PIPELOOM_PIPELINE_PIPELINE_H_
#define PIPELOOM_PIPELINE_PIPELINE_H_

#include <torch/nn/modules/container/any.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/executor.h"
#include "pipeloom/pipeline/choice.h"

namespace pipeloom {

// Writes `text` and a line end to standard error.
void PrintProgress(const std::string& text);

struct PipelineOptions {
  // May be left out beside a schedule or a choice.
  int microbatches = 0;
  // Each rank's limit, such as "70GB". Empty means none.
  std::string memory;
  // Is tried on copies, to size its state. The default is AdamW.
  std::function<std::unique_ptr<torch::optim::Optimizer>(const Tensors&)>
      optimizer;
  // For the search.
  double seconds = 10;
  // What is given is not searched for.
  std::optional<Schedule> schedule;
  std::optional<LayerSplit> split;
  // In place of those. It is measured again only if there is a limit.
  std::optional<Choice> choice;
  // Called on the first rank of the first pipeline. May be null.
  std::function<void(const std::string&)> on_progress = PrintProgress;
  // Turn off for a model that draws no random numbers, if its ranks are
  // threads. They then need not take turns at the CPU's generator.
  bool seeded = true;
  // For the executor, but for its loss and transport. Shapes are always dynamic
  // and the loss always shared. The seed's default is the first rank's own.
  ExecutorOptions executor;
  // Also consider moving activations to the host, up to the executor's
  // `max_host_memory`.
  bool offload = false;
};

struct CheckpointOptions {
  // A checkpoint of another model is refused. The default is made of the
  // weights' names and sizes.
  std::string model;
  // Any text of the trainer's, which Load() returns.
  std::string note;
  // The number of checkpoints that stay in the folder.
  int keep = 2;
};

struct LoadedCheckpoint {
  // The steps that were done. Zero if the folder has no checkpoint.
  int64_t step = 0;
  std::string note;
};

// Every rank makes the same calls in the same order, with the same batch as the
// rest of its pipeline. No exception escapes.
class Pipeline {
 public:
  // Makes the layer of that number. It takes what the layer before returns, a
  // Tensor or Tensors. The first takes the batch's inputs, one by one if there
  // are up to three. A tensor that two layers hold is tied.
  using LayerMaker = std::function<torch::nn::AnyModule(int)>;

  // `example` is the largest batch. `transport` may be null for one rank. Each
  // rank needs a `model` of its own, of which it keeps its share.
  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(
      const torch::nn::Sequential& model, const Batch& example,
      LossFunction loss, std::shared_ptr<Transport> transport,
      PipelineOptions options);
  // For a model that need not fit on a rank. A layer may be made several times,
  // and draws what it would if all were made in turn.
  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(
      int num_layers, const LayerMaker& make, const Batch& example,
      LossFunction loss, std::shared_ptr<Transport> transport,
      PipelineOptions options);
  ~Pipeline();

  // As the executor's, on a batch from any device.
  absl::StatusOr<StepResult> Step(const Batch& batch,
                                  const StepOptions& options = {});
  // The modules are in evaluation mode meanwhile.
  absl::StatusOr<StepResult> Evaluate(const Batch& batch,
                                      const StepOptions& options = {});

  // This rank's, each once. A name is that of the layer, a dot, and the
  // weight's own.
  Tensors parameters() const { return named_parameters().values(); }
  torch::OrderedDict<std::string, at::Tensor> named_parameters() const;

  // Adds a checkpoint of the weights, the buffers, the optimiser's state and
  // the seed to `folder`, which all ranks must see. A kill at any moment leaves
  // the one before whole. It takes SGD, Adam, AdamW, Adagrad and RMSprop.
  absl::Status Save(const std::string& folder,
                    const torch::optim::Optimizer& optimizer,
                    const CheckpointOptions& options = {});
  // Resumes from the newest, whatever its ranks and schedule were.
  absl::StatusOr<LoadedCheckpoint> Load(const std::string& folder,
                                        torch::optim::Optimizer& optimizer,
                                        const CheckpointOptions& options = {});
  // Proves that all ranks see `folder` and that it can be written, and keeps
  // other jobs out. The first Save() would do so, hours later.
  absl::Status Claim(const std::string& folder);

  const Choice& choice() const;
  Executor& executor();

 private:
  struct State;
  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(
      std::vector<std::string> names, const LayerMaker& make,
      const Batch& example, LossFunction loss,
      std::shared_ptr<Transport> transport, PipelineOptions options);
  explicit Pipeline(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_PIPELINE_PIPELINE_H_
