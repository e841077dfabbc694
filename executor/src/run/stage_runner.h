// Runs F, I, W and B of one stage, from the mailbox to the mailbox.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_STAGE_RUNNER_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_STAGE_RUNNER_H_

#include <c10/core/Device.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/agreement/replica_meetings.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/loss_study.h"
#include "executor/src/loss/metric_study.h"
#include "executor/src/loss/seed_guard.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/offload/stash.h"
#include "executor/src/rows/row_guard.h"
#include "executor/src/run/batch_guard.h"
#include "executor/src/run/call.h"
#include "executor/src/run/mailbox.h"
#include "executor/src/run/random_numbers.h"
#include "executor/src/run/replay.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/executor/tape.h"

namespace pipeloom::internal {

// What the stages of one rank share.
struct StageEnvironment {
  const Schedule& schedule;
  const StageGraph& graph;
  const ExecutorOptions& options;
  Mailbox& mailbox;
  Account& account;
  Weigher& weigher;
  LossStudy& study;
  MetricStudy& metric_study;
  ReplicaMeetings& replicas;
  Metrics& metrics;
  RandomNumbers& random;
  Audit& audit;
  Leftovers& leftovers;
  c10::Device device;
  bool checks_rows;
  bool has_replicas;
};

// Methods may throw what the stage, the loss or autograd throws.
class StageRunner {
 public:
  StageRunner(const Stage& stage, const StageEnvironment& environment);

  const Stage& stage() const { return stage_; }

  // A compute action is these three in turn, so that hooks see what it takes
  // and what it gives. Run() replaces the inputs in `tensors` with the outputs.
  Tensors Gather(const Action& action, const Call& call);
  absl::Status Run(const Action& action, Call& call, Tensors& tensors);
  absl::Status Scatter(const Action& action, Tensors tensors);

  // Has `stash` take what the forward of that microbatch has saved.
  std::vector<Stash::Moved> Stow(int microbatch, Stash& stash);

  // Drops all that a failed step left.
  void Clear();

 private:
  // What one microbatch keeps from its forward to its last backward.
  struct Activation {
    std::optional<Tape> tape;
    // For each input, whether its gradient is wanted back.
    c10::SmallVector<bool, 8> watched;
    // For each producer, how many of the inputs are its.
    c10::SmallVector<int, 2> input_counts;
    int num_outputs = 0;
    RowMarks input_marks;
    RowMarks output_marks;
    // Whether its backward is to run under GuardBackward().
    bool guards_backward = false;
    Labels input_labels;
    Labels output_labels;
    // Those of the earlier stages, and then with this one's. The added loss is
    // the tape's last input, and its last output.
    Extras extras;
    int num_extras_in = 0;
    bool has_loss_in = false;
    bool has_loss_out = false;
    // On the last stage: whether a mean and a sum are weighed beside the loss.
    bool has_terms_apart = false;
    // If the loss's own terms are, these name the last output of the tape. That
    // is the recomputed stage's if one of its outputs is the loss.
    std::vector<std::string> parts;
    std::optional<size_t> recomputed_loss;
    // For a stage that recomputes. Its loss has a tape of its own, so that the
    // loss function runs only once. It may still lead into the first forward's
    // graph, through a tensor that the stage has kept.
    Tensors inputs;
    Replay replay;
    std::optional<Tape> first_tape;
    std::optional<Tape> loss_tape;
    c10::SmallVector<bool, 8> loss_watched;
    // The added loss's, on its way in or out.
    at::Tensor loss_gradient;
    // If the stage offloads: the memory of its inputs and outputs.
    std::vector<WeakStorage> boundary;
  };

  bool is_first() const { return stage_.index == 0; }
  bool is_last() const {
    return stage_.index + 1 == env_.schedule.num_stages();
  }
  bool IsLocal(int stage) const {
    return env_.schedule.placement[stage] ==
           env_.schedule.placement[stage_.index];
  }
  // The positions of the outputs that go to `consumer`, or null for all.
  const std::vector<int>* Route(int consumer) const;
  StageContext ContextFor(int microbatch, const Call& call);

  void NoteBoundary(Activation& activation, const Tensors& tensors) const;
  Tensors GatherInputs(int microbatch, const Call& call);
  Tensors GatherGradients(int microbatch, const Call& call);
  absl::Status Forward(int microbatch, Call& call, Tensors& tensors);
  // Calls the stage, on a fresh tape when training. The added loss, if there is
  // one, is the last of both `inputs` and the result.
  Tensors CallStage(Activation& activation, Tensors inputs,
                    const StageContext& context);
  // The same under the guards. Returns whether its footprint is new, as
  // when a layer has been turned on.
  absl::StatusOr<bool> CallGuarded(Activation& activation, Tensors& tensors,
                                   const StageContext& context,
                                   const Call& call, RowGuard::Taps& taps);
  // After a forward, and outside what watches that.
  absl::Status Try(int microbatch, const Call& call, const Tensors& results);
  bool HasLoss(const Tensors& outputs, const Call& call);
  // `uncut` are a recomputed stage's outputs as it gave them.
  absl::Status RunLoss(Activation& activation, const StageContext& context,
                       const Tensors& uncut, std::optional<OpWatch>& operators,
                       Call& call, Tensors& tensors);
  // An AddedWatch sees the first forward, and any that follows an added loss
  // until it has judged one.
  Tensors CallWatchingAdded(Tensors& inputs, const StageContext& context);
  absl::Status Recompute(int microbatch, const Call& call);
  absl::Status Backward(const Action& action, const Call& call,
                        Tensors& gradients);
  absl::Status CheckEmbeddings(const Tensors& outputs) const;
  absl::Status ScatterOutputs(int microbatch, const Tensors& outputs);

  const Stage& stage_;
  const StageEnvironment& env_;
  const bool offloads_;
  std::vector<Activation> activations_;
  // All later stages are on this rank.
  bool ends_here_ = true;
  Replay::Memory replay_memory_;
  // The B and W actions of this step so far.
  int weight_passes_ = 0;
  bool has_counted_uses_ = false;
  SeedGuard seed_guard_;
  // These three are for evaluation and for training.
  std::array<bool, 2> watches_added_ = {true, true};
  std::array<bool, 2> has_judged_added_ = {};
  std::array<RowGuard, 2> row_guards_;
  int forwards_ = 0;
  // What the loss function had in the latest training step.
  bool needs_targets_ = false;
  bool needs_a_number_ = true;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_STAGE_RUNNER_H_
