#include "executor/src/run/interpreter.h"

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/run/receive_backlog.h"
#include "flight/cause.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom::internal {

Interpreter::Interpreter(const Schedule& schedule,
                         const std::vector<Stage>& stages,
                         const ExecutorOptions& options, Weights weights,
                         Fence fence, Transport* host_channel, Streams& streams,
                         Watchdog& watchdog, Reporter& reporter)
    : schedule_(schedule),
      options_(options),
      rank_(options.transport->rank()),
      fence_(fence),
      streams_(streams),
      watchdog_(watchdog),
      reporter_(reporter),
      index_(schedule, rank_),
      mailbox_(index_),
      environment_{
          schedule,
          index_.graph(),
          options,
          watchdog,
          mailbox_,
          streams.device(),
          options.data_parallel != nullptr ? options.data_parallel->rank() : 0},
      runners_(schedule.num_stages()),
      shapes_(schedule.num_ranks(), host_channel, streams),
      messenger_(rank_, streams, watchdog, reporter, index_, mailbox_, shapes_),
      collectives_(options, std::move(weights), streams, reporter) {
  for (const Stage& stage : stages)
    runners_[stage.index] = std::make_unique<StageRunner>(stage, environment_);
}

absl::Status Interpreter::Run(Program& program, Call& call) {
  const Plan& plan = program.next_plan();
  streams_.UseQueuesOf(plan);
  messenger_.BeginCall(program);
  collectives_.BeginCall(call);
  const absl::Status status = Catching([&] { return RunSteps(plan, call); });
  if (!status.ok()) {
    const std::string place =
        IsCollectivePart(place_.kind)
            ? absl::StrCat("the all-reduce of ",
                           ToString(plan.collectives[place_.index]))
            : DescribePlace(place_);
    return flight::WithCause(
        WithPlace(absl::StrCat("rank ", rank_, ", ", place), status),
        flight::kNamesRank | flight::kNamesAction);
  }
  JoinTrainersReductions();
  TotalLoss(call);
  collectives_.EndCall(call);
  if (!streams_.on_host())
    watchdog_.Track(*streams_.stream(StreamId::kCompute));
  program.shapes_known = program.has_run = true;
  return absl::OkStatus();
}

absl::Status Interpreter::RunSteps(const Plan& plan, Call& call) {
  const std::vector<PlanStep>& steps = plan.ranks[rank_].steps;
  std::optional<ReceiveBacklog> backlog;
  if (streams_.on_host() && plan.sends_shapes)
    backlog.emplace(plan, rank_, index_.graph(), shapes_);
  for (size_t position = 0; position < steps.size(); ++position) {
    const PlanStep& step = steps[position];
    if (backlog && ReceiveBacklog::Takes(step)) {
      place_ = step;
      PIPELOOM_RETURN_IF_ERROR(backlog->Add(step));
      continue;
    }
    while (const PlanStep* due = backlog ? backlog->TakeDue(step) : nullptr) {
      PIPELOOM_RETURN_IF_ERROR(RunGroup(plan, {due, 1}, call));
      PIPELOOM_RETURN_IF_ERROR(backlog->Ran(*due));
    }
    // On the host, separate posts progress independently anyway, and can be
    // waited for apart.
    size_t count = 1;
    for (; !streams_.on_host() && steps[position].group_continues &&
           position + 1 < steps.size();
         ++position) {
      ++count;
    }
    PIPELOOM_RETURN_IF_ERROR(RunGroup(plan, {&step, count}, call));
  }
  return absl::OkStatus();
}

absl::Status Interpreter::RunGroup(const Plan& plan,
                                   absl::Span<const PlanStep> group,
                                   Call& call) {
  const PlanStep& step = group.front();
  place_ = step;
  watchdog_.Reach(&step);
  if (watchdog_.failed()) return watchdog_.status();
  switch (step.kind) {
    case StepKind::kCompute:
      return RunAction(step, call);
    case StepKind::kHold:
      return messenger_.Hold(step);
    case StepKind::kShapes:
      return messenger_.ExchangeShapes(step);
    case StepKind::kAllocate:
      return messenger_.Allocate(step);
    case StepKind::kTransfer:
      return messenger_.TransferGroup(group);
    case StepKind::kRelease:
      return messenger_.Release(step);
    case StepKind::kPrepare:
    case StepKind::kAllReduce:
    case StepKind::kFinish:
      return RunCollectivePart(step, plan.collectives[step.index], call);
    case StepKind::kRecord:
      streams_.Record(step);
      break;
    case StepKind::kWait:
      streams_.Wait(step);
      break;
  }
  return absl::OkStatus();
}

absl::Status Interpreter::RunCollectivePart(const PlanStep& step,
                                            const Collective& collective,
                                            Call& call) {
  if (step.kind == StepKind::kAllReduce) return collectives_.Start(collective);
  if (step.kind == StepKind::kFinish) return collectives_.Finish(collective);
  // The collectives that close a step read the finished gradients.
  if (collective.kind != CollectiveKind::kReplicaGradients)
    JoinTrainersReductions();
  collectives_.Prepare(collective, call);
  return absl::OkStatus();
}

absl::Status Interpreter::RunAction(const PlanStep& step, Call& call) {
  const Action& action = step.action;
  if (IsSharding(action.kind)) return RunSharding(action, call);
  absl::Status status;
  index_.graph().ForEachInput(action, [&](const Message& message) {
    if (!status.ok() || schedule_.placement[message.source] == rank_) return;
    place_.action = Action::Recv(message);
    status = messenger_.Deliver(message);
  });
  PIPELOOM_RETURN_IF_ERROR(status);
  watchdog_.Reach(&step);
  PIPELOOM_RETURN_IF_ERROR(action.kind == ActionKind::kOverlap
                               ? RunOverlapped(action, call)
                               : RunCompute(action, call));
  if (!streams_.on_host())
    watchdog_.Track(*streams_.stream(StreamId::kCompute));
  return absl::OkStatus();
}

absl::Status Interpreter::RunOverlapped(const Action& pair, Call& call) {
  if (!options_.run_overlapped) {
    PIPELOOM_RETURN_IF_ERROR(RunCompute(pair.forward_half(), call));
    return RunCompute(pair.backward_half(), call);
  }
  // Kept here too, in case the trainer swallows the exception.
  absl::Status failure;
  const auto half = [&](const Action& action, int& calls) {
    return [&, action] {
      if (failure.ok() && ++calls == 1)
        failure = Catching([&] { return RunCompute(action, call); });
      if (!failure.ok())
        throw std::runtime_error(std::string(failure.message()));
    };
  };
  int forwards = 0;
  int backwards = 0;
  place_.action = pair;
  options_.run_overlapped({pair, half(pair.forward_half(), forwards),
                           half(pair.backward_half(), backwards)});
  if (!failure.ok() || (forwards == 1 && backwards == 1)) return failure;
  place_.action = pair;
  return absl::FailedPreconditionError(absl::StrCat(
      "run_overlapped must call each half once, and called the forward ",
      forwards, " and the backward ", backwards, " times"));
}

HookEvent Interpreter::ComputeEvent(const Action& action) const {
  return {.kind = HookKind::kCompute,
          .action = action,
          .finished = streams_.on_host(),
          .stream = streams_.stream(StreamId::kCompute)};
}

absl::Status Interpreter::RunCompute(const Action& action, Call& call) {
  place_.action = action;
  StageRunner& runner = *runners_[action.stage];
  Tensors tensors = runner.Gather(action, call);
  HookEvent event = ComputeEvent(action);
  event.tensors = tensors;
  PIPELOOM_RETURN_IF_ERROR(reporter_.Around(event, [&](HookEvent& after) {
    absl::Status status = runner.Run(action, call, tensors);
    after.tensors = tensors;
    // The result of an asynchronous collective is a subclass that waits at its
    // first use, which must not come after the fence.
    for (const at::Tensor& tensor : tensors) {
      if (fence_ == Fence::kAll && IsSubclass(tensor)) tensor.detach().clone();
    }
    return status;
  }));
  return runner.Scatter(action, std::move(tensors));
}

absl::Status Interpreter::RunSharding(const Action& action, const Call& call) {
  const Stage& stage = runners_[action.stage]->stage();
  return reporter_.Around(ComputeEvent(action), [&](HookEvent&) {
    if (action.kind == ActionKind::kUnshard && stage.unshard) stage.unshard();
    if (action.kind == ActionKind::kReshard && stage.reshard) stage.reshard();
    if (action.kind == ActionKind::kReduceGrad && stage.reduce_grad &&
        call.options.reduce_gradients) {
      joins_.push_back(stage.reduce_grad());
      // Behind a fence, the reduction may not outlast its action.
      if (fence_ != Fence::kNone) JoinTrainersReductions();
    }
    return absl::OkStatus();
  });
}

void Interpreter::JoinTrainersReductions() {
  for (const std::function<void()>& join : std::exchange(joins_, {})) {
    if (join) join();
  }
}

void Interpreter::Clear() {
  joins_.clear();
  collectives_.Clear();
  messenger_.Clear();
  shapes_.Clear();
  mailbox_.Clear();
  for (const std::unique_ptr<StageRunner>& runner : runners_) {
    if (runner != nullptr) runner->Clear();
  }
}

}  // namespace pipeloom::internal
