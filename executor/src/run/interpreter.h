// The one loop that runs every Plan on every transport.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_INTERPRETER_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_INTERPRETER_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/agreement/forgotten_ties.h"
#include "executor/src/agreement/pipeline_meetings.h"
#include "executor/src/agreement/replica_meetings.h"
#include "executor/src/gradients/collectives.h"
#include "executor/src/loss/outcome.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/offload/copier.h"
#include "executor/src/run/batch_tape.h"
#include "executor/src/run/call.h"
#include "executor/src/run/mailbox.h"
#include "executor/src/run/messenger.h"
#include "executor/src/run/program.h"
#include "executor/src/run/shape_channel.h"
#include "executor/src/run/stage_runner.h"
#include "executor/src/run/streams.h"
#include "executor/src/run/watchdog.h"
#include "executor/src/updates/update_guard.h"

namespace pipeloom::internal {

class Interpreter {
 public:
  // All that is passed by reference must outlive it. `hosts` joins the hosts of
  // the pipeline, and may be null, as `recorder` may.
  Interpreter(const Schedule& schedule, const std::vector<Stage>& stages,
              const ExecutorOptions& options, const Agreement& agreement,
              Transport* hosts, Streams& streams, Watchdog& watchdog,
              Reporter& reporter, FlightRecorder* recorder);

  Account& account() { return account_; }
  Audit& audit() { return audit_; }
  UpdateGuard& updates() { return updates_; }
  RandomNumbers& random() { return random_; }
  PipelineMeetings& meetings() { return meetings_; }
  ReplicaMeetings& replicas() { return replicas_; }
  // Those of all this rank's stages.
  Tensors Buffers() const;
  absl::Status AlignWeights() { return collectives_.AlignWeights(Buffers()); }

  // Agrees on the call with the other ranks and replicas.
  absl::Status Open(Program& program, Call& call, int timed_steps);
  // Then issues this rank's steps of the program's next Plan. An error names
  // the rank and the place, and leaves buffers in flight: abort, then Clear().
  absl::Status Run(Program& program, Call& call);
  void Clear();

 private:
  absl::Status RunSteps(const Plan& plan, Call& call);
  // `group` is one step, or several transfers.
  absl::Status RunGroup(const Plan& plan, absl::Span<const PlanStep> group,
                        Call& call);
  absl::Status RunCollectivePart(const PlanStep& step,
                                 const Collective& collective, Call& call);
  absl::Status RunAction(const PlanStep& step, Call& call);
  absl::Status RunOverlapped(const Action& pair, Call& call);
  absl::Status RunCompute(const Action& action, Call& call);
  absl::Status RunSharding(const Action& action, const Call& call);
  absl::Status RunCopy(const Action& action);
  HookEvent ComputeEvent(const Action& action) const;
  void JoinTrainersReductions();
  // Once the last compute has run: readies the gradients and the loss for the
  // collectives that close a step.
  absl::Status CloseCompute(Call& call);
  absl::Status EndCall(Call& call);
  bool ChecksTies(const Call& call) const;
  double DivisorOf(const Call& call) const;

  const Schedule& schedule_;
  const std::vector<Stage>& stages_;
  const ExecutorOptions& options_;
  const Agreement& agreement_;
  const int rank_;
  Streams& streams_;
  Watchdog& watchdog_;
  Reporter& reporter_;
  const MessageIndex index_;
  Mailbox mailbox_;
  Account account_;
  Audit audit_;
  UpdateGuard updates_;
  ForgottenTies ties_;
  Leftovers leftovers_;
  Weigher weigher_;
  LossStudy study_;
  MetricStudy metric_study_;
  CallOutcome outcome_;
  RandomNumbers random_;
  PipelineMeetings meetings_;
  ReplicaMeetings replicas_;
  const StageEnvironment environment_;
  // By stage; null for those of other ranks.
  std::vector<std::unique_ptr<StageRunner>> runners_;
  ShapeChannel shapes_;
  Messenger messenger_;
  Collectives collectives_;
  Copier copier_;
  // Of the listed weights, in the latest training step.
  uint64_t weights_digest_;
  uint64_t evaluations_ = 0;
  bool has_trained_ = false;
  // Some rank has weights that have not been through a step.
  bool has_new_weights_ = true;

  // The rest is of one call.
  std::vector<std::function<void()>> joins_;
  // The reductions of a replica that is ahead of the others.
  std::vector<Action> put_off_;
  std::optional<BatchTape> batch_tape_;
  std::vector<std::string> side_inputs_reached_;
  bool compute_closed_ = false;
  // Inside CloseCompute(), whose errors are of no step of the Plan.
  bool is_closing_ = false;
  // What an error is to name.
  PlanStep place_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_INTERPRETER_H_
