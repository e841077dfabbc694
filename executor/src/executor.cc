#include "pipeloom/executor/executor.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/agreement/shared_group.h"
#include "executor/src/observers/flight_recorder.h"
#include "executor/src/run/cost_meter.h"
#include "executor/src/run/interpreter.h"
#include "executor/src/run/program.h"
#include "executor/src/startup/all_gather.h"
#include "executor/src/startup/connect.h"
#include "executor/src/startup/handshake.h"
#include "executor/src/startup/setup.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/rewrites.h"

namespace pipeloom {

using internal::Program;

namespace {

// Lowers at the trainer's costs and cap.
absl::StatusOr<Plan> FirstPlan(const Schedule& schedule,
                               const ExecutorOptions& options,
                               const internal::Agreement& agreement,
                               bool send_shapes) {
  return internal::MakePlan(schedule, options, agreement,
                            {.costs = options.costs,
                             .send_shapes = send_shapes,
                             .max_buffers = options.max_message_buffers});
}

}  // namespace

struct Executor::State {
  State(Schedule schedule_in, std::vector<Stage> stages_in,
        ExecutorOptions options_in, Plan plan)
      : schedule(std::move(schedule_in)),
        stages(std::move(stages_in)),
        options(std::move(options_in)),
        trains(HasBackward(schedule)),
        step(options.first_step),
        main{.steady = std::move(plan)},
        reporter(hooks),
        watchdog({rank(), internal::TransportsOf(options), options.timeout,
                  options.first_step_timeout,
                  internal::FlightRecorder::FolderOf(options.flight_recorder)},
                 hooks),
        streams(*options.transport, watchdog) {}

  int rank() const { return options.transport->rank(); }

  // Runs `body` under the watchdog, on the transport's device. An error fails
  // the executor.
  template <typename Body>
  absl::Status Watched(bool first, const char* activity, Body body) {
    if (getpid() != process) {
      return absl::FailedPreconditionError(
          "the executor belongs to the process from which this one was forked");
    }
    if (watchdog.failed()) {
      const absl::Status failure = watchdog.FailAndWait(watchdog.status());
      return {failure.code(),
              absl::StrCat("the executor has failed: ", failure.message())};
    }
    if (busy.exchange(true))
      return absl::FailedPreconditionError(
          "the executor is already inside a call");
    const internal::UpdateGuard::Pause pause;
    watchdog.Enter(first, activity);
    const auto transports = internal::TransportsOf(options);
    for (const auto& transport : transports) transport->SuspendTimeout(true);
    absl::Status status = Catching([&] {
      c10::OptionalDeviceGuard device;
      if (!streams.on_host()) device.reset_device(streams.device());
      const internal::SharedGroup::Turn turn(*group, watchdog);
      streams.BeginCall();
      return body();
    });
    // Two of them may share one library's setting.
    for (auto each = transports.rbegin(); each != transports.rend(); ++each)
      (*each)->SuspendTimeout(false);
    watchdog.Leave();
    if (!status.ok() || watchdog.failed()) {
      status = watchdog.FailAndWait(status);
      if (interpreter) interpreter->Clear();
    }
    busy = false;
    return status;
  }

  absl::Status Start();
  absl::Status Connect();
  absl::StatusOr<Program> MakeProgram(const Schedule& source) const;
  void StartMeasuring();
  absl::Status SwitchPlans();
  absl::StatusOr<Program*> EvaluationProgram();
  // Takes `batch` if it is not null, and otherwise `microbatches`.
  absl::StatusOr<StepResult> Run(bool training, const Batch* batch,
                                 const std::vector<Batch>& microbatches,
                                 const StepOptions& step_options);

  const Schedule schedule;
  std::vector<Stage> stages;
  const ExecutorOptions options;
  const pid_t process = getpid();
  const std::shared_ptr<internal::SharedGroup> group =
      internal::SharedGroup::Of(*options.transport);
  const bool trains;
  internal::Agreement agreement;
  int64_t step;
  std::atomic<bool> busy = false;
  // The watchdog points into these Plans and calls these hooks, so they outlive
  // it.
  Program main;
  std::optional<Program> evaluation;
  std::unique_ptr<internal::FlightRecorder> recorder;
  Hooks hooks;
  internal::Reporter reporter;
  internal::Watchdog watchdog;
  internal::Streams streams;
  std::optional<internal::Interpreter> interpreter;
  std::optional<internal::CostMeter> meter;
  bool warmed_up = false;
  std::optional<Costs> measured_costs;
  // The cap of a Plan for measured costs.
  int max_buffers = 0;
};

absl::StatusOr<Program> Executor::State::MakeProgram(
    const Schedule& source) const {
  const bool dynamic = options.shapes == Shapes::kDynamic;
  Program program;
  PIPELOOM_ASSIGN_OR_RETURN(program.steady,
                            FirstPlan(source, options, agreement,
                                      dynamic && !agreement.host_channel));
  if (!dynamic) {
    PIPELOOM_ASSIGN_OR_RETURN(
        program.learning,
        FirstPlan(source, options, agreement, /*send_shapes=*/true));
  }
  return program;
}

absl::Status Executor::State::Connect() {
  PIPELOOM_ASSIGN_OR_RETURN(main, MakeProgram(schedule));
  max_buffers = options.max_message_buffers.value_or(MostBuffers(main.steady) +
                                                     kSpareBuffers);
  group->NoteExecutor(agreement.executor);
  PIPELOOM_ASSIGN_OR_RETURN(
      Transport* const hosts,
      group->ConnectHosts(*options.transport, streams, watchdog));
  watchdog.SetActivity("the start-up handshake");
  interpreter.emplace(schedule, stages, options, agreement, hosts, streams,
                      watchdog, reporter, recorder.get());
  Tensors replicated = interpreter->account().listed().all;
  for (const at::Tensor& buffer : interpreter->Buffers())
    replicated.push_back(buffer);
  PIPELOOM_RETURN_IF_ERROR(internal::GreetGroups(main.steady, replicated,
                                                 agreement, options, streams));
  PIPELOOM_RETURN_IF_ERROR(internal::ConnectLinks(
      main.steady, agreement, *options.transport, hosts, streams, watchdog));
  PIPELOOM_RETURN_IF_ERROR(interpreter->replicas().Connect(trains, watchdog));
  if (agreement.fence == Fence::kAll && rank() == 0) {
    TORCH_WARN_ONCE(
        "pipeloom's messages will not overlap compute, since the stages have "
        "collectives of their own and ",
        agreement.unordered);
  }
  if (agreement.measures) StartMeasuring();
  watchdog.SetActivity("the start-up handshake");
  const c10::NoGradGuard no_grad;
  return interpreter->AlignWeights();
}

void Executor::State::StartMeasuring() {
  if (agreement.can_measure) meter.emplace(hooks);
}

// Hooks and the flight record see it as one all-reduce, and a wait for that.
absl::Status Executor::State::SwitchPlans() {
  meter->BeginCall(/*typical=*/false);
  // From here on, the watchdog points into no Plan.
  PIPELOOM_RETURN_IF_ERROR(watchdog.AwaitDevice());
  watchdog.SetActivity("the pooling of measured costs");
  const Collective pooling = {.kind = CollectiveKind::kCosts};
  HookEvent event = {.kind = HookKind::kCollective,
                     .collective = &pooling,
                     .stream = streams.stream(StreamId::kComm)};
  PIPELOOM_RETURN_IF_ERROR(
      reporter.Around(event, [](HookEvent&) { return absl::OkStatus(); }));
  event.kind = HookKind::kWait;
  event.finished = true;
  return reporter.Around(event, [&](HookEvent&) -> absl::Status {
    PIPELOOM_ASSIGN_OR_RETURN(
        const Costs costs,
        meter->Pool(schedule.num_stages(), options, streams));
    meter.reset();
    // The sizes keep the new Plan within the buffers that were counted on.
    Costs sized = costs;
    sized.boundary = options.costs.boundary;
    absl::StatusOr<Plan> plan =
        internal::MakePlan(schedule, options, agreement,
                           {.costs = sized,
                            .send_shapes = main.steady.sends_shapes,
                            .max_buffers = max_buffers});
    // Only the trainer's own costs may have found an order within the cap.
    if (absl::IsResourceExhausted(plan.status())) plan = main.steady;
    PIPELOOM_RETURN_IF_ERROR(plan.status());
    PIPELOOM_RETURN_IF_ERROR(internal::ComparePlans(*plan, options, streams));
    main.steady = *std::move(plan);
    measured_costs = costs;
    return absl::OkStatus();
  });
}

absl::Status Executor::State::Start() {
  PIPELOOM_ASSIGN_OR_RETURN(
      recorder, internal::FlightRecorder::Attach(options, main.steady, hooks));
  absl::Status disagreement;
  PIPELOOM_RETURN_IF_ERROR(
      Watched(/*first=*/true, "the start-up handshake", [&]() -> absl::Status {
        absl::StatusOr<internal::Agreement> greeted =
            internal::GreetPipeline(schedule, main.steady, stages, options,
                                    group->next_executor(), streams);
        if (!greeted.ok()) {
          // Every rank of the pipeline has seen the same, so unless another
          // group waits for us, the transport can be left fit for another try.
          const bool seen_by_all =
              absl::IsFailedPrecondition(greeted.status()) &&
              internal::TransportsOf(options).size() == 1;
          if (!seen_by_all) return greeted.status();
          disagreement = greeted.status();
          return absl::OkStatus();
        }
        agreement = *std::move(greeted);
        if (recorder) recorder->SetRunId(agreement.run_id);
        return Connect();
      }));
  if (recorder) {
    disagreement.ok() ? recorder->SetReady() : recorder->Fail(disagreement);
  }
  return disagreement;
}

absl::StatusOr<Program*> Executor::State::EvaluationProgram() {
  if (!trains) return &main;
  if (!evaluation) {
    PIPELOOM_ASSIGN_OR_RETURN(evaluation, MakeProgram(ForwardOnly(schedule)));
  }
  return &*evaluation;
}

absl::StatusOr<StepResult> Executor::State::Run(
    bool training, const Batch* batch, const std::vector<Batch>& microbatches,
    const StepOptions& step_options) {
  const bool first =
      training || !trains ? !main.has_run : !evaluation.has_value();
  StepResult result;
  PIPELOOM_RETURN_IF_ERROR(Watched(first, "the start of a step", [&] {
    reporter.BeginCall(step, training && trains);
    const HookEvent event = {.kind = HookKind::kStep,
                             .finished = streams.on_host(),
                             .stream = streams.stream(StreamId::kCompute)};
    return reporter.Around(event, [&](HookEvent&) -> absl::Status {
      PIPELOOM_RETURN_IF_ERROR(watchdog.Check());
      PIPELOOM_RETURN_IF_ERROR(interpreter->audit().Review(/*wait=*/false));
      internal::Call call = {
          .microbatches = microbatches,
          .options = step_options,
          .step = step,
          .is_step = training,
          .training = training && trains,
          .has_last_stage = schedule.placement.back() == rank()};
      PIPELOOM_RETURN_IF_ERROR(internal::PrepareCall(
          call, batch, options, schedule.num_microbatches));
      PIPELOOM_ASSIGN_OR_RETURN(Program * program,
                                training ? &main : EvaluationProgram());
      const c10::NoGradGuard no_grad;
      PIPELOOM_RETURN_IF_ERROR(
          interpreter->Open(*program, call, meter ? meter->steps() : kNone));
      // Replicas may differ in all their other calls.
      const bool all_meet =
          program == &main && (call.reduces || !agreement.has_replicas);
      const bool typical = all_meet && std::exchange(warmed_up, true);
      if (meter) meter->BeginCall(typical);
      PIPELOOM_RETURN_IF_ERROR(interpreter->Run(*program, call));
      result = std::move(call.result);
      return meter && meter->has_enough() ? SwitchPlans() : absl::OkStatus();
    });
  }));
  if (training) ++step;
  return result;
}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(
    const Schedule& schedule, std::vector<Stage> stages,
    ExecutorOptions options) {
  return Catching([&]() -> absl::StatusOr<std::unique_ptr<Executor>> {
    // Lowering gives the better message for a fault in the messages alone.
    PIPELOOM_RETURN_IF_ERROR(Verify(WithoutMessages(schedule)));
    PIPELOOM_RETURN_IF_ERROR(
        internal::CompleteSetup(schedule, stages, options));
    PIPELOOM_ASSIGN_OR_RETURN(
        Plan plan, FirstPlan(schedule, options, {}, /*send_shapes=*/false));
    auto state = std::make_unique<State>(schedule, std::move(stages),
                                         std::move(options), std::move(plan));
    PIPELOOM_RETURN_IF_ERROR(state->Start());
    return std::unique_ptr<Executor>(new Executor(std::move(state)));
  });
}

Executor::Executor(std::unique_ptr<State> state) : state_(std::move(state)) {}

Executor::~Executor() {
  // A forked child has none of our threads, and shares our connections.
  if (getpid() != state_->process) {
    [[maybe_unused]] const State* const left = state_.release();
    return;
  }
  if (const absl::Status last = Finish(); !last.ok())
    IgnoringErrors(
        [&] { TORCH_WARN("the last step failed: ", last.message()); });
  if (state_->streams.on_host()) return;
  // One that has failed elsewhere may still be closing its transports.
  if (!status().ok()) Synchronize().IgnoreError();
  // Destroying an event makes its device current, and then the one that it
  // found, which would open a context there.
  c10::OptionalDeviceGuard device;
  IgnoringErrors([&] { device.reset_device(state_->streams.device()); });
  state_.reset();
}

absl::StatusOr<StepResult> Executor::Step(const Batch& batch,
                                          const StepOptions& options) {
  return state_->Run(/*training=*/true, &batch, {}, options);
}

absl::StatusOr<StepResult> Executor::StepMicrobatches(
    const std::vector<Batch>& microbatches, const StepOptions& options) {
  return state_->Run(/*training=*/true, nullptr, microbatches, options);
}

absl::StatusOr<StepResult> Executor::Evaluate(const Batch& batch,
                                              const StepOptions& options) {
  return state_->Run(/*training=*/false, &batch, {}, options);
}

absl::StatusOr<StepResult> Executor::EvaluateMicrobatches(
    const std::vector<Batch>& microbatches, const StepOptions& options) {
  return state_->Run(/*training=*/false, nullptr, microbatches, options);
}

absl::Status Executor::SetWeights(int stage, Tensors parameters,
                                  Tensors buffers) {
  return state_->Watched(/*first=*/false, "SetWeights()", [&] {
    const auto found = std::ranges::find(state_->stages, stage, &Stage::index);
    if (found == state_->stages.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat("this rank has no stage ", stage));
    }
    found->parameters = std::move(parameters);
    found->buffers = std::move(buffers);
    PIPELOOM_RETURN_IF_ERROR(
        internal::CheckWeights(*found, state_->streams.device()));
    state_->interpreter->account().List();
    return absl::OkStatus();
  });
}

absl::Status Executor::AlignWeights() {
  return state_->Watched(/*first=*/true, "AlignWeights()", [&] {
    PIPELOOM_RETURN_IF_ERROR(state_->interpreter->meetings().Open(
        internal::PipelineMeetings::Purpose::kAlign, state_->step));
    const c10::NoGradGuard no_grad;
    return state_->interpreter->AlignWeights();
  });
}

absl::Status Executor::Synchronize() {
  return state_->Watched(/*first=*/false, "the end of a step", [&] {
    PIPELOOM_RETURN_IF_ERROR(
        state_->interpreter->updates().Verdict(/*is_over=*/false));
    PIPELOOM_RETURN_IF_ERROR(state_->watchdog.AwaitDevice());
    return state_->interpreter->audit().Review(/*wait=*/true);
  });
}

absl::Status Executor::Finish() {
  if (getpid() != state_->process || !status().ok()) return absl::OkStatus();
  const internal::UpdateGuard::Pause pause;
  internal::UpdateGuard& updates = state_->interpreter->updates();
  const absl::Status update = updates.Verdict(/*is_over=*/true);
  updates.Clear();
  if (!update.ok()) return state_->watchdog.FailAndWait(update);
  // On the CPU a step leaves nothing behind, and peers may be gone by now.
  return state_->streams.on_host() ? absl::OkStatus() : Synchronize();
}

absl::StatusOr<std::vector<std::string>> Executor::Gather(
    const std::string& bytes) {
  std::vector<std::string> all;
  PIPELOOM_RETURN_IF_ERROR(
      state_->Watched(/*first=*/false, "Gather()", [&]() -> absl::Status {
        PIPELOOM_RETURN_IF_ERROR(state_->interpreter->meetings().Open(
            internal::PipelineMeetings::Purpose::kGather, state_->step));
        PIPELOOM_ASSIGN_OR_RETURN(
            all, internal::AllGather(bytes, *state_->options.transport,
                                     state_->streams));
        return absl::OkStatus();
      }));
  return all;
}

void Executor::Resume(int64_t step, uint64_t seed) {
  state_->step = step;
  state_->interpreter->random().Reseed(seed);
}

void Executor::ForgetShapes() {
  state_->main.shapes_known = false;
  if (state_->evaluation) state_->evaluation->shapes_known = false;
}

void Executor::MeasureCosts() { state_->StartMeasuring(); }

void Executor::SetTimeout(std::chrono::milliseconds timeout) {
  state_->watchdog.SetTimeout(timeout);
}

void Executor::Abort(const absl::Status& reason) {
  state_->watchdog.Fail(reason.ok() ? absl::CancelledError("aborted") : reason);
}

absl::Status Executor::status() const { return state_->watchdog.status(); }
Hooks& Executor::hooks() { return state_->hooks; }
const Plan& Executor::plan() const { return state_->main.steady; }
const std::optional<Costs>& Executor::measured_costs() const {
  return state_->measured_costs;
}
StreamMode Executor::streams() const { return state_->agreement.streams; }
Fence Executor::fence() const { return state_->agreement.fence; }
const Transport& Executor::transport() const {
  return *state_->options.transport;
}
int64_t Executor::gradient_sum_bytes() const {
  return state_->interpreter->account().sum_bytes();
}
int64_t Executor::step() const { return state_->step; }

int Executor::replica() const {
  return state_->options.data_parallel != nullptr
             ? state_->options.data_parallel->rank()
             : 0;
}

}  // namespace pipeloom
