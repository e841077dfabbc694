// The one loop that runs every Plan on every transport.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_INTERPRETER_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_INTERPRETER_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/gradients/collectives.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/run/call.h"
#include "executor/src/run/mailbox.h"
#include "executor/src/run/messenger.h"
#include "executor/src/run/program.h"
#include "executor/src/run/shape_channel.h"
#include "executor/src/run/stage_runner.h"
#include "executor/src/run/streams.h"
#include "executor/src/run/watchdog.h"

namespace pipeloom::internal {

class Interpreter {
 public:
  // All that is passed by reference must outlive it.
  Interpreter(const Schedule& schedule, const std::vector<Stage>& stages,
              const ExecutorOptions& options, Weights weights, Fence fence,
              Transport* host_channel, Streams& streams, Watchdog& watchdog,
              Reporter& reporter);

  absl::Status AlignWeights() { return collectives_.AlignWeights(); }

  // Issues this rank's steps of the program's next Plan. An error names the
  // rank and the place, and leaves buffers in flight: abort, then Clear().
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
  HookEvent ComputeEvent(const Action& action) const;
  void JoinTrainersReductions();

  const Schedule& schedule_;
  const ExecutorOptions& options_;
  const int rank_;
  const Fence fence_;
  Streams& streams_;
  Watchdog& watchdog_;
  Reporter& reporter_;
  const MessageIndex index_;
  Mailbox mailbox_;
  const StageEnvironment environment_;
  // By stage; null for those of other ranks.
  std::vector<std::unique_ptr<StageRunner>> runners_;
  ShapeChannel shapes_;
  Messenger messenger_;
  Collectives collectives_;
  std::vector<std::function<void()>> joins_;
  // What an error is to name.
  PlanStep place_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_INTERPRETER_H_
