// The settings of an executor and of one step.

#ifndef PIPELOOM_EXECUTOR_OPTIONS_H_
#define PIPELOOM_EXECUTOR_OPTIONS_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/lowering/lower.h"

namespace pipeloom {

// Replicas sum a gradient of this many elements where it is, as an all-reduce
// of its own costs less than two copies. Smaller ones are copied into one
// bucket.
inline constexpr int64_t kUnbucketedElements = 1 << 18;

// How the losses of the microbatches make the step's loss.
enum class Reduction {
  // Each is a mean over its rows, and is weighted by its share of the rows of
  // all replicas.
  kMean,
  // They are added, and replicas are averaged.
  kSum,
  // Each is a sum over its tokens; their total is divided by
  // StepOptions::token_count.
  kPerToken,
  // They are averaged, whatever their sizes.
  kMicrobatchMean,
  // Each is a mean over its labels, and is weighted by its share of the labels
  // of all replicas. ExecutorOptions::count says what they are.
  kTokenMean,
  // They are added, over the replicas too.
  kTotal,
  // As the loss function would weigh the whole batch, which its autograd graph
  // tells, or else more calls of it. Where neither does, the step fails.
  kAuto,
};

enum class Shapes {
  // The first step learns each message's shapes; later steps send none, and
  // fail if one changes. Microbatches may differ from each other.
  kStatic,
  // Every message announces its shapes. On an accelerator they go from host to
  // host, unless the transport has no host channel.
  kDynamic,
};

// Ranks beyond the pipeline over which a stage's weights are sharded, such as a
// tensor-parallel group. They must run the same schedule at the same rank.
struct ShardGroup {
  std::shared_ptr<Transport> transport;
  // Weights of which every member holds all, and which the norm counts once.
  Tensors replicated;
};

// Ranks beyond the pipeline with which a stage runs collectives of its own, as
// under FSDP. The executor fails them along with itself, and keeps its messages
// from overlapping their collectives where that could hang.
struct StageGroup {
  // On the pipeline's device, or on the CPU if they go through the host.
  std::shared_ptr<Transport> transport;
  // The collectives are in REDUCE_GRAD alone, as DDP's are. Otherwise all
  // members must run the same schedule at the same rank.
  bool only_reduces = false;
  // The members train on different data, and the stages average their
  // gradients. `only_reduces` implies it.
  bool replicas = false;
};

// What the executor takes a tensor for, when it is listed or a backward first
// reaches it.
struct Leaf {
  enum class Role {
    // Clipped, and averaged over replicas.
    kWeight,
    // Neither. The default for the batch's own tensors.
    kData,
    // A wrapper's working copy of a weight, as FSDP gathers one.
    kStandIn,
  };

  Role role = Role::kWeight;
  // For messages.
  std::string name;
  // Such as its layer's class. Equal weights of two kinds are no clones.
  std::string kind;
  // Where the model holds it, if several blocks do so alike. Two ranks' copies
  // with the same are taken for one weight, even if they start as constants.
  std::string shared_as;
  // Which part of the whole this rank holds. Tied copies must agree on it.
  std::string sharding;
  // The loss function holds it, and no stage does.
  bool is_of_loss = false;
  // Its stage averages it over replicas, in `reduce_grad`.
  bool averaged_by_stage = false;
  // Its stage sums the microbatches' gradients in a wider type.
  bool summed_by_stage = false;
  // Ask ExecutorOptions::gradient_of about it.
  bool has_own_gradient = false;
};

// For weights of a subclass that is sharded over other ranks, such as DTensor.
struct ShardedTensors {
  // This rank's part of a weight or a gradient, sharing its memory. Any other
  // tensor is returned as it is.
  std::function<at::Tensor(const at::Tensor&)> local_part;
  // The squared norm of the whole gradients of `weights`, which may lack them.
  std::function<at::Tensor(const Tensors& weights)> squared_norm;
};

// An overlapped F/B pair that a trainer has taken over. It calls each half
// once, in either order, on the calling thread.
struct OverlappedPair {
  Action action;
  std::function<void()> forward;
  std::function<void()> backward;
};

// The flight recorder keeps each rank's latest actions in a file, from which
// `pipeloom diagnose` tells why a job hung or failed.
struct FlightRecorderOptions {
  // Where the files go. The default is $PIPELOOM_FLIGHT_RECORD; without either
  // the recorder is off.
  std::string folder;
  // The number of actions to keep. The default holds a few steps.
  std::optional<int> capacity;
  // This pipeline's number in the job. The default comes from the transports.
  std::optional<int> pipeline;
  // Note a SIGTERM or SIGINT that ends the process, so that ranks which the
  // launcher stops are not taken for dead. A program's own handler is left be.
  bool note_signals = true;
  // Turn off for an executor that is only a helper beside the job's own.
  bool enabled = true;
};

inline constexpr int kSpareBuffers = 4;

struct ExecutorOptions {
  // Needed on the last stage's rank, unless the schedule is forward-only.
  LossFunction loss;
  Reduction reduction = Reduction::kAuto;
  // This rank's end of the pipeline. It may be left out if there is one rank.
  std::shared_ptr<Transport> transport;
  Shapes shapes = Shapes::kStatic;
  // Decide the order of messages. Left as they are, they serve only until the
  // executor has measured its own.
  Costs costs;
  // Time the three training steps after the first, and from then on run a Plan
  // made for those times. By default that is done unless `costs` are given, or
  // the job has more ranks than the executor's groups account for: a stage
  // might run collectives with those, and they must then keep to one Plan.
  std::optional<bool> measure_costs;
  // The ranks of the whole job. By default, what its launcher says.
  std::optional<int> job_size;
  // The most messages that a rank may hold at once. By default the first Plan
  // has no cap, and one for measured costs may hold kSpareBuffers more than it.
  std::optional<int> max_message_buffers;
  // By default kLink if every rank's transport can open links and promises that
  // they are safe, as NCCL does under its implicit launch order. On the CPU,
  // where no message queues behind another, it has no effect.
  std::optional<StreamMode> streams;
  // Return the loss and the metrics on every rank, and over `data_parallel`.
  bool share_loss = false;
  // The same, over the replicas of `stage_groups` too. They must then all make
  // the same calls.
  bool share_over_wrappers = false;
  // Seed each forward's random numbers from this, the replica, the step, the
  // stage and the microbatch. Without it, each call draws one number from the
  // caller's generator, in place of the seed and the step.
  std::optional<uint64_t> seed;
  // The number of the first step, for a run that resumes.
  int64_t first_step = 0;

  // Joins this rank to the same rank of the other pipelines. Weights start from
  // its rank 0's, and gradients are averaged over it.
  std::shared_ptr<Transport> data_parallel;
  std::vector<ShardGroup> shard_groups;
  std::vector<StageGroup> stage_groups;
  // Optional. Runs the schedule's overlapped pairs; the default is F, then B.
  std::function<void(const OverlappedPair&)> run_overlapped;

  // How long a rank may go without progress. Start-up and the first step of
  // training and of evaluation get `first_step_timeout`, if that is longer.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  std::chrono::milliseconds first_step_timeout = std::chrono::minutes(15);
  FlightRecorderOptions flight_recorder;

  // For a pass of one's own: edits each Plan after lowering. Every rank must
  // make the same edits. The result is checked again, unless `check_plan` is
  // off, which gives up every guarantee.
  std::function<void(Plan&)> edit_plan;
  bool check_plan = true;

  // For Reduction::kTokenMean: what a microbatch's mean is taken over, as one
  // number. The default counts the labels that are not negative, in the first
  // integer target or else in the side input "labels". So does a result that is
  // undefined.
  std::function<at::Tensor(const Batch&)> count;
  // Where a weight's gradient lives, if not in grad(). The executor adds to
  // that tensor what a hook has not moved there, and clips and averages it.
  std::function<at::Tensor(const at::Tensor& weight)> gradient_of;
  // Sum the microbatches' 16-bit gradients in float32, which takes 4 bytes for
  // each such weight while its stage's backwards last.
  bool sum_in_float32 = true;
  // Refuse two stages' equal weights that are neither tied nor part of cloned
  // layers.
  bool check_ties = true;
  // Refuse a stage in which the rows of a batch that was split act on each
  // other, but for batch norm, and ranks that hold different batches.
  // Reduction::kMicrobatchMean turns it off too.
  bool check_rows = true;
  // Fail the next call if an update has gone by a number from this rank's
  // gradients or weights alone, as clipping by their norm or global pruning
  // does.
  bool check_updates = true;
  // The accelerator of a rank without a transport, if no listed weight shows
  // it.
  std::optional<c10::Device> device;
  // Optional, for messages: where in the trainer's code this thread is.
  std::function<std::string()> locate;
  // For Reduction::kAuto: no number by which the loss is multiplied or divided
  // comes from the batch or its size. A loss that cannot be tried on more rows,
  // as a stage's own cannot, may have such factors only with this.
  bool constant_factors = false;
  // Optional. It is asked from inside each operator that scales one number by
  // a number of the host's, or makes a tensor of one. Its answer takes the
  // place of that promise.
  std::function<bool()> vouch_for_factor;
  // Optional. Corrects what a tensor is taken for. It may run on any thread,
  // and may throw.
  std::function<void(const at::Tensor&, Leaf&)> describe_leaf;
  ShardedTensors sharded;
  // The most bytes that this rank may have offloaded at once. A step that needs
  // more fails.
  std::optional<int64_t> max_host_memory;
};

// The ranks compare these at the start of each step.
struct StepOptions {
  // For Reduction::kPerToken. With data parallelism, give the count of all
  // replicas divided by their number.
  std::optional<double> token_count;
  // Multiplies the gradients, not the loss that is returned, and is divided out
  // of their norm. A rank that leaves it at 1 takes the last stage's.
  double loss_scale = 1.0;
  // Turn off while accumulating, to skip the data-parallel reduction.
  bool reduce_gradients = true;
  // Scale the gradients down to at most this norm, taken over all stages and
  // shard groups with `loss_scale` divided out. Infinity only measures it.
  std::optional<double> max_grad_norm;
  bool return_outputs = false;
  // This step's share of an accumulation. It multiplies the gradients too, and
  // stays in their norm.
  double weight = 1.0;
  // If any gradient is not finite, make all ranks' NaN, so that every rank's
  // loss scaler skips the update. It is on once `loss_scale` has been above 1.
  bool share_overflow = false;
  // Turn off if the stages will skip their own reductions, as under no_sync().
  bool stages_reduce = true;
  // Under Reduction::kMicrobatchMean, divide the gradients at the step's end
  // and not each loss. That suits a loss that runs a backward of its own, and
  // knows nothing of its weight.
  bool divide_afterwards = false;
  // For microbatches that the caller has split from one batch: the rows of its
  // inputs. The ranks that give it must agree.
  std::optional<int64_t> batch_rows;
  // Stands for the whole batch. The ranks that give it must agree.
  std::optional<uint64_t> batch_digest;
  // Under Reduction::kTokenMean, on the last stage's rank: in this call the
  // loss is a sum, and is weighed as under kTotal.
  bool is_sum = false;
};

// Nothing in it holds an autograd graph. On an accelerator its tensors are
// ready in the order of the caller's current stream.
struct StepResult {
  // On the last stage's rank. With `share_loss` it is on all, in float64, and
  // NaN if there was no loss to compute.
  at::Tensor loss;
  // On the last stage's rank: each microbatch's loss, with what stages added.
  Tensors microbatch_losses;
  // On the last stage's rank, with `return_outputs`: those of each microbatch.
  std::vector<Tensors> outputs;
  // With `max_grad_norm`: the norm before clipping.
  at::Tensor grad_norm;
  // Where the loss is: what StageContext::Report() was given, in float64.
  // One that it was to find the reduction of, and could not, is NaN.
  std::map<std::string, at::Tensor> metrics;
  // With `share_loss`: the rows or labels that the loss is a mean over, or NaN
  // for a total.
  at::Tensor count;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_OPTIONS_H_
