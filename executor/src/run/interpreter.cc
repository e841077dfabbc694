#include "executor/src/run/interpreter.h"

#include <bit>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/autograd/running.h"
#include "executor/src/run/receive_backlog.h"
#include "executor/src/startup/setup.h"
#include "flight/cause.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom::internal {

Interpreter::Interpreter(const Schedule& schedule,
                         const std::vector<Stage>& stages,
                         const ExecutorOptions& options,
                         const Agreement& agreement, Transport* hosts,
                         Streams& streams, Watchdog& watchdog,
                         Reporter& reporter, FlightRecorder* recorder)
    : schedule_(schedule),
      stages_(stages),
      options_(options),
      agreement_(agreement),
      rank_(options.transport->rank()),
      streams_(streams),
      watchdog_(watchdog),
      reporter_(reporter),
      index_(schedule, rank_),
      mailbox_(index_),
      account_(schedule, stages, options, agreement.tied,
               agreement.checks_rows && schedule.num_microbatches > 1),
      audit_(streams),
      updates_(options, account_, streams),
      weigher_(options, schedule.num_microbatches, agreement.num_replicas),
      study_(options, schedule.num_microbatches, agreement.num_replicas,
             weigher_, account_, audit_, streams.device()),
      metric_study_(options,
                    schedule.num_microbatches > 1 || agreement.num_replicas > 1,
                    weigher_, account_, audit_, streams.device()),
      outcome_(weigher_, metric_study_, streams.device()),
      random_(streams.device(), options, agreement.replica, watchdog),
      meetings_(schedule, agreement.executor,
                Forum(*options.transport, hosts, streams), weigher_, audit_,
                recorder),
      replicas_(options, agreement, account_, weigher_, study_, audit_, streams,
                recorder),
      environment_{schedule,
                   index_.graph(),
                   options,
                   mailbox_,
                   account_,
                   weigher_,
                   study_,
                   metric_study_,
                   replicas_,
                   outcome_.metrics(),
                   random_,
                   audit_,
                   leftovers_,
                   streams.device(),
                   agreement.checks_rows,
                   agreement.num_replicas > 1},
      runners_(schedule.num_stages()),
      shapes_(schedule.num_ranks(), agreement.host_channel ? hosts : nullptr,
              streams),
      messenger_(rank_, streams, watchdog, reporter, index_, mailbox_, shapes_,
                 streams.on_host() ? nullptr : hosts),
      collectives_(options, account_, audit_, streams, reporter),
      copier_(streams, reporter, options.max_host_memory),
      weights_digest_(account_.Digest(account_.listed().all)) {
  for (const Stage& stage : stages)
    runners_[stage.index] = std::make_unique<StageRunner>(stage, environment_);
  if (HasCopies(schedule)) streams.AddCopyStream();
}

Tensors Interpreter::Buffers() const {
  Tensors buffers;
  for (const Stage& stage : stages_)
    buffers.insert(buffers.end(), stage.buffers.begin(), stage.buffers.end());
  return buffers;
}

double Interpreter::DivisorOf(const Call& call) const {
  return call.options.divide_afterwards ? schedule_.num_microbatches : 1;
}

absl::Status Interpreter::Open(Program& program, Call& call, int timed_steps) {
  Standing standing = {.timed_steps = timed_steps,
                       .compares_batches = agreement_.checks_rows,
                       .weighs_terms = study_.terms().is_used(),
                       .may_differ = study_.evidence(call).may_differ()};
  if (call.training) {
    const uint64_t digest = account_.Digest(account_.listed().all);
    standing.weights_changed = std::exchange(weights_digest_, digest) != digest;
    weigher_.AllowDevice(has_trained_ && !weigher_.is_guess() &&
                         agreement_.last_stage_has_replicas &&
                         replicas_.agree_on_basis() &&
                         !meetings_.wants_weights());
  }
  PIPELOOM_RETURN_IF_ERROR(updates_.BeginCall(call.training, audit_));
  standing.rescaling = updates_.rescaling();
  standing.reaction = updates_.reaction();
  PIPELOOM_RETURN_IF_ERROR(meetings_.Open(call, program, standing));
  weigher_.SetScale(call.training ? call.options.loss_scale *
                                        call.options.weight * DivisorOf(call)
                                  : 1);
  if (!call.training) {
    // A trainer may update by evaluations alone, as MeZO does.
    return std::has_single_bit(++evaluations_) ? collectives_.CompareTies()
                                               : absl::OkStatus();
  }
  study_.terms().SetIsRead(meetings_.wants_weights());
  has_new_weights_ |= standing.weights_changed;
  if (standing.weights_changed && !agreement_.tied.empty())
    PIPELOOM_RETURN_IF_ERROR(GreetTies(stages_, options_, streams_));
  PIPELOOM_RETURN_IF_ERROR(replicas_.Open(call));
  collectives_.BeginStep(standing.weights_changed);
  account_.BeginStep(call, DivisorOf(call));
  batch_tape_.emplace(call, account_);
  return absl::OkStatus();
}

absl::Status Interpreter::Run(Program& program, Call& call) {
  const Plan& plan = program.next_plan();
  streams_.UseQueuesOf(plan);
  messenger_.BeginCall(program);
  compute_closed_ = false;
  const RunningScope running(call.training ? &account_ : nullptr);
  const RandomNumbers::CallScope random(random_, call);
  absl::Status status = Catching([&] { return RunSteps(plan, call); });
  if (!status.ok()) {
    if (is_closing_) return status;
    const std::string place =
        IsCollectivePart(place_.kind)
            ? absl::StrCat("the all-reduce of ",
                           ToString(plan.collectives[place_.index]))
            : DescribePlace(place_);
    return flight::WithCause(
        WithPlace(absl::StrCat("rank ", rank_, ", ", place), status),
        flight::kNamesRank | flight::kNamesAction);
  }
  if (&plan != &program.steady) messenger_.LearnGradientLayouts();
  PIPELOOM_RETURN_IF_ERROR(EndCall(call));
  if (!streams_.on_host())
    watchdog_.Track(*streams_.stream(StreamId::kCompute));
  program.shapes_known = program.has_run = true;
  return absl::OkStatus();
}

absl::Status Interpreter::CloseCompute(Call& call) {
  if (std::exchange(compute_closed_, true)) return absl::OkStatus();
  is_closing_ = true;
  if (replicas_.is_ahead()) {
    watchdog_.SetActivity("the wait for the other replicas' last steps");
    PIPELOOM_RETURN_IF_ERROR(replicas_.AwaitOthers(call));
    streams_.JoinQueues();
    for (const Action& action : std::exchange(put_off_, {}))
      PIPELOOM_RETURN_IF_ERROR(RunSharding(action, call));
  }
  JoinTrainersReductions();
  if (call.training) {
    account_.Close();
    account_.BeginAction(stages_.front().index, /*is_last=*/true);
    side_inputs_reached_ = batch_tape_.value().Backward(DivisorOf(call));
    batch_tape_.reset();
    PIPELOOM_RETURN_IF_ERROR(account_.EndAction());
    const char* const purpose = TakesNorm(call)        ? "the gradient norm"
                                : DivisorOf(call) != 1 ? "scale_grads"
                                : options_.data_parallel != nullptr
                                    ? "the average over replicas"
                                    : nullptr;
    PIPELOOM_RETURN_IF_ERROR(account_.CheckGradientsAreKnown(purpose));
  }
  PIPELOOM_RETURN_IF_ERROR(call.training ? replicas_.Close(call)
                                         : study_.EndEvaluation(call));
  if (SharesOverReplicas(options_) && call.has_last_stage)
    PIPELOOM_RETURN_IF_ERROR(replicas_.PrepareSharing(call, outcome_));
  outcome_.Reduce(call);
  if (options_.share_over_wrappers && call.has_last_stage)
    PIPELOOM_RETURN_IF_ERROR(
        replicas_.ShareOverWrappers(outcome_.Buffer(call)));
  is_closing_ = false;
  return absl::OkStatus();
}

bool Interpreter::ChecksTies(const Call& call) const {
  return call.training && options_.check_ties && schedule_.num_stages() > 1;
}

absl::Status Interpreter::EndCall(Call& call) {
  watchdog_.SetActivity("the end of a step");
  PIPELOOM_RETURN_IF_ERROR(CloseCompute(call));
  outcome_.Finish(call);
  weigher_.EndCall();
  if (call.training) collectives_.EndStep(call);
  if (call.training && options_.check_updates && schedule_.num_ranks() > 1)
    updates_.EndStep(call, leftovers_, stages_);
  leftovers_.EndCall();
  const bool has_checks = audit_.Submit();
  const bool is_new = call.training && std::exchange(has_new_weights_, false);
  // Before the meeting, so that no other rank ends a step that fails here.
  // An evaluation's loss is there to be read, and no call need follow.
  if (is_new || (has_checks && !call.training))
    PIPELOOM_RETURN_IF_ERROR(audit_.Review(/*wait=*/true));
  PIPELOOM_RETURN_IF_ERROR(meetings_.Close(call, side_inputs_reached_));
  has_trained_ |= call.training;
  if (!ChecksTies(call)) return absl::OkStatus();
  return is_new ? ties_.Check(account_, *options_.transport, streams_)
                : ties_.CheckLateLeaves(account_);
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
    case StepKind::kReserve:
      copier_.Reserve(step.action);
      break;
    case StepKind::kCopy:
      return RunCopy(step.action);
    case StepKind::kEvict:
      copier_.Evict(step.action);
      break;
  }
  return absl::OkStatus();
}

absl::Status Interpreter::RunCollectivePart(const PlanStep& step,
                                            const Collective& collective,
                                            Call& call) {
  if (step.kind == StepKind::kAllReduce) return collectives_.Start(collective);
  if (step.kind == StepKind::kFinish) return collectives_.Finish(collective);
  if (collective.kind == CollectiveKind::kReplicaGradients)
    return collectives_.Prepare(collective, call, {});
  PIPELOOM_RETURN_IF_ERROR(CloseCompute(call));
  if (collective.kind == CollectiveKind::kLoss) {
    PIPELOOM_RETURN_IF_ERROR(meetings_.Share(call, outcome_.names()));
  } else if (collective.kind != CollectiveKind::kReplicaLoss) {
    return collectives_.Prepare(collective, call, {});
  }
  return collectives_.Prepare(collective, call, outcome_.Buffer(call));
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

absl::Status Interpreter::RunCopy(const Action& action) {
  if (action.kind == ActionKind::kReload) return copier_.Reload(action);
  Stash stash(streams_.device(), account_);
  return copier_.Offload(action,
                         runners_[action.stage]->Stow(action.microbatch, stash),
                         stash.is_back());
}

HookEvent Interpreter::ComputeEvent(const Action& action) const {
  return {.kind = HookKind::kCompute,
          .action = action,
          .finished = streams_.on_host(),
          .stream = streams_.stream(StreamId::kCompute)};
}

absl::Status Interpreter::RunCompute(const Action& action, Call& call) {
  place_.action = action;
  copier_.HandBack(action);
  StageRunner& runner = *runners_[action.stage];
  Tensors tensors = runner.Gather(action, call);
  HookEvent event = ComputeEvent(action);
  event.tensors = tensors;
  PIPELOOM_RETURN_IF_ERROR(reporter_.Around(event, [&](HookEvent& after) {
    audit_.SetAction(action);
    absl::Status status = runner.Run(action, call, tensors);
    audit_.SetAction(std::nullopt);
    after.tensors = tensors;
    // The result of an asynchronous collective is a subclass that waits at its
    // first use, which must not come after the fence.
    for (const at::Tensor& tensor : tensors) {
      if (agreement_.fence == Fence::kAll && IsSubclass(tensor))
        tensor.detach().clone();
    }
    return status;
  }));
  // No other rank has ended its step by now.
  if (action.microbatch == 0 && ChecksTies(call) && !has_new_weights_)
    PIPELOOM_RETURN_IF_ERROR(ties_.CheckLateLeaves(account_));
  return runner.Scatter(action, std::move(tensors));
}

absl::Status Interpreter::RunSharding(const Action& action, const Call& call) {
  const Stage& stage = runners_[action.stage]->stage();
  if (action.kind == ActionKind::kReduceGrad && call.training && call.reduces) {
    if (replicas_.is_ahead()) {
      put_off_.push_back(action);
      return absl::OkStatus();
    }
    account_.Seal(action.stage);
  }
  return reporter_.Around(ComputeEvent(action), [&](HookEvent&) {
    if (action.kind == ActionKind::kUnshard && stage.unshard) stage.unshard();
    if (action.kind == ActionKind::kReshard && stage.reshard) stage.reshard();
    if (action.kind == ActionKind::kReduceGrad && stage.reduce_grad &&
        call.options.reduce_gradients) {
      joins_.push_back(stage.reduce_grad());
      // Behind a fence, the reduction may not outlast its action.
      if (agreement_.fence != Fence::kNone) JoinTrainersReductions();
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
  put_off_.clear();
  batch_tape_.reset();
  account_.Clear();
  updates_.Clear();
  outcome_.Clear();
  meetings_.Clear();
  replicas_.Clear();
  collectives_.Clear();
  copier_.Clear();
  messenger_.Clear();
  shapes_.Clear();
  mailbox_.Clear();
  for (const std::unique_ptr<StageRunner>& runner : runners_) {
    if (runner != nullptr) runner->Clear();
  }
}

}  // namespace pipeloom::internal
