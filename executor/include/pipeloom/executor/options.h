// The settings of an executor and of one step.

#ifndef PIPELOOM_EXECUTOR_OPTIONS_H_
#define PIPELOOM_EXECUTOR_OPTIONS_H_

#include <chrono>
#include <cstdint>
#include <functional>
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

// How the losses of the microbatches make the step's loss.
enum class Reduction {
  // Each is a mean over its rows, and is weighted by its share of the rows.
  kMean,
  // They are added.
  kSum,
  // Each is a sum over its tokens; their total is divided by
  // StepOptions::token_count.
  kPerToken,
  // They are averaged, whatever their sizes.
  kMicrobatchMean,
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
};

inline constexpr int kSpareBuffers = 4;

struct ExecutorOptions {
  // Needed on the last stage's rank, unless the schedule is forward-only.
  LossFunction loss;
  Reduction reduction = Reduction::kMean;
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
  // Return the loss on every rank, and averaged over replicas.
  bool share_loss = false;
  // Seed each forward's random numbers from this, the replica, the step, the
  // stage and the microbatch. Without it the generators are left alone.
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
};

// Every rank passes the same `reduce_gradients`, and sets `max_grad_norm` or
// not alike.
struct StepOptions {
  // For Reduction::kPerToken. With data parallelism, give the count of all
  // replicas divided by their number.
  std::optional<double> token_count;
  // Multiplies the gradients, not the loss that is returned.
  double loss_scale = 1.0;
  // Turn off while accumulating, to skip the data-parallel reduction.
  bool reduce_gradients = true;
  // Scale the gradients down to at most this norm, taken over all stages and
  // shard groups with `loss_scale` divided out. Infinity only measures it.
  std::optional<double> max_grad_norm;
  bool return_outputs = false;
};

// Nothing in it holds an autograd graph. On an accelerator its tensors are
// ready in the order of the caller's current stream.
struct StepResult {
  // On the last stage's rank. With `share_loss` it is on all, in float64, and
  // NaN if there was no loss to compute.
  at::Tensor loss;
  // On the last stage's rank: what the loss function gave for each microbatch.
  Tensors microbatch_losses;
  // On the last stage's rank, with `return_outputs`: those of each microbatch.
  std::vector<Tensors> outputs;
  // With `max_grad_norm`: the norm before clipping.
  at::Tensor grad_norm;
};

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_OPTIONS_H_
