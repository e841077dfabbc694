// Runs one rank's share of a schedule on libtorch.

#ifndef PIPELOOM_EXECUTOR_EXECUTOR_H_
#define PIPELOOM_EXECUTOR_EXECUTOR_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/executor/batch.h"
#include "pipeloom/executor/hooks.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Every rank makes the same calls in the same order, from one thread at a time.
// Ranks that do not are told so. No exception escapes. Once a call has failed,
// the transports are aborted, the gradients are not to be trusted, and every
// later call returns that error.
class Executor {
 public:
  // `stages` are those that `schedule` places on the transport's rank, in any
  // order. A fault in this rank's own arguments is returned before anything is
  // sent. Then the ranks compare their Plans and settings, and connect.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(
      const Schedule& schedule, std::vector<Stage> stages,
      ExecutorOptions options);

  // Calls Finish(), and warns if that fails. In a forked child it does nothing.
  ~Executor();

  // Runs every forward and backward of one batch, and adds to the weights'
  // gradients. On an accelerator it returns once all is enqueued, in order with
  // the caller's current stream, so a failure may surface at the next call.
  absl::StatusOr<StepResult> Step(const Batch& batch,
                                  const StepOptions& options = {});
  // The same for a batch that is already split. A rank that needs no data may
  // pass an empty list.
  absl::StatusOr<StepResult> StepMicrobatches(
      const std::vector<Batch>& microbatches, const StepOptions& options = {});

  // Runs the forwards alone, keeping no activations and leaving the gradients
  // as they are. There is a loss if there is a loss function, and there are
  // targets or it needs none. The batch may change its shapes, and may have
  // fewer rows than there are microbatches.
  absl::StatusOr<StepResult> Evaluate(const Batch& batch,
                                      const StepOptions& options = {});
  absl::StatusOr<StepResult> EvaluateMicrobatches(
      const std::vector<Batch>& microbatches, const StepOptions& options = {});

  // Replaces a stage's `parameters` and `buffers`, between steps.
  absl::Status SetWeights(int stage, Tensors parameters, Tensors buffers);

  // Gives replicas their rank 0's weights and buffers, and tied copies their
  // earliest stage's values, as Create() did. Every rank of every replica calls
  // it, as after loading a checkpoint that stores a tied weight once.
  absl::Status AlignWeights();

  // Replaces the options `first_step` and, if there is one, `seed`. Every rank
  // calls it between the same two steps, as after loading a checkpoint.
  void Resume(int64_t step, uint64_t seed);

  // Waits until the device has done all earlier steps, or they have failed.
  absl::Status Synchronize();
  // The same after the last step and its update, but it waits for no peer on
  // the CPU, and does nothing after a failure or in a forked child.
  absl::Status Finish();

  // Under Shapes::kStatic, makes the next step learn the shapes again. Every
  // rank calls it between the same two steps.
  void ForgetShapes();

  // Times the next three training steps, and then switches to a Plan made for
  // those times, as after a change of shapes or of the model. Every rank of
  // every group calls it between the same two steps. It does nothing if the
  // order of messages is not the executor's to choose, or if the device has no
  // clock.
  void MeasureCosts();

  // Returns every rank's `bytes`, in the order of the pipeline's ranks. It is
  // for small things, such as measurements, and every rank calls it between the
  // same two steps.
  absl::StatusOr<std::vector<std::string>> Gather(const std::string& bytes);

  // These three are safe from any thread.
  void SetTimeout(std::chrono::milliseconds timeout);
  void Abort(const absl::Status& reason);
  absl::Status status() const;

  Hooks& hooks();
  // The Plan of a training step whose shapes are known, or, under
  // Shapes::kDynamic, of every training step. A step that ends a measurement
  // replaces it.
  const Plan& plan() const;
  // What it was made for, in milliseconds, once costs have been measured.
  const std::optional<Costs>& measured_costs() const;
  StreamMode streams() const;
  // Which actions no message overlaps.
  Fence fence() const;
  const Transport& transport() const;
  // This pipeline's rank in the data-parallel group, or 0.
  int replica() const;
  // The most memory that the latest step's float32 sums of gradients took.
  int64_t gradient_sum_bytes() const;
  // The number of the next training step.
  int64_t step() const;

 private:
  struct State;
  explicit Executor(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_EXECUTOR_H_
