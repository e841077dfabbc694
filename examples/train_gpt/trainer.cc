#include "examples/train_gpt/trainer.h"

#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "examples/train_gpt/meters.h"
#include "examples/train_gpt/model.h"
#include "examples/train_gpt/profile.h"
#include "examples/train_gpt/progress.h"
#include "examples/train_gpt/reference.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/observers/profiler.h"
#include "pipeloom/executor/observers/tracer.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/pipeline/checksum.h"
#include "pipeloom/pipeline/pipeline.h"

namespace gpt {
namespace {

// What a checkpoint must have been made for.
pipeloom::CheckpointOptions CheckpointOf(const Job& job) {
  const Flags& flags = job.flags;
  const ModelFlags& model = flags.model;
  return {
      .model = absl::StrFormat(
          "--blocks %d --width %d --heads %d --context %d --vocabulary %d%s",
          model.blocks, model.width, model.heads, model.context,
          model.vocabulary, model.untied ? " --untied" : ""),
      .note = absl::StrFormat(
          "--seed %d --batch %d --learning-rate %g --clip %g, text %s",
          model.seed, job.rows, flags.learning_rate, flags.clip,
          pipeloom::Checksum(job.corpus.text()))};
}

class Trainer {
 public:
  Trainer(const Job& job, const Groups& groups)
      : job_(job),
        flags_(job.flags),
        groups_(groups),
        device_(groups.pipeline->device()),
        replica_(groups.data_parallel ? groups.data_parallel->rank() : 0),
        rank_(replica_ * groups.pipeline->size() + groups.pipeline->rank()) {}

  absl::StatusOr<bool> Run() {
    PIPELOOM_RETURN_IF_ERROR(MakePipeline());
    optimizer_ = MakeOptimizer(pipeline_->parameters());
    if (flags_.check) reference_.emplace(flags_, device_);
    PIPELOOM_ASSIGN_OR_RETURN(const int64_t done, Resume());
    int64_t last = flags_.steps;
    // A check needs some steps, which are then nobody's wish to keep.
    if (reference_ && done >= last) {
      last = done + kCheckSteps;
      saves_ = false;
    }
    if (rank_ == 0) progress_.emplace(job_, done, last);
    if (pipeloom::HasBackward(job_.schedule) && done < last) {
      PIPELOOM_RETURN_IF_ERROR(TrainBetween(done + 1, last));
    } else {
      PIPELOOM_ASSIGN_OR_RETURN(const double loss, Validate());
      if (rank_ == 0)
        Print(absl::StrFormat("nothing to train%s  validation %.4f",
                              flags_.trace.empty() && flags_.profile.empty()
                                  ? ""
                                  : ", so no trace or profile is written",
                              loss));
    }
    if (!reference_) return true;
    Print(absl::StrFormat("check %s on rank %d: %s",
                          reference_->passed() ? "passed" : "FAILED", rank_,
                          reference_->Summary()));
    return reference_->passed();
  }

 private:
  pipeloom::Batch Example() const {
    return ShareOf(job_.corpus.Validation(job_.rows, device_));
  }

  absl::Status MakePipeline() {
    const Model model(flags_.model, device_);
    PIPELOOM_ASSIGN_OR_RETURN(
        pipeline_,
        pipeloom::Pipeline::Create(
            flags_.model.num_layers(),
            [&](int index) { return model.MakeModule(index); }, Example(),
            model.Loss(), groups_.pipeline,
            {.choice = pipeloom::Choice{job_.schedule, job_.split},
             .seeded = false,
             .executor = {.reduction = pipeloom::Reduction::kPerToken,
                          .costs = job_.costs,
                          .data_parallel = groups_.data_parallel,
                          .timeout = job_.timeout(),
                          .first_step_timeout = job_.start_timeout(),
                          .flight_recorder = {flags_.flight_record}}}));
    return absl::OkStatus();
  }

  // Returns the number of steps that earlier runs have done.
  absl::StatusOr<int64_t> Resume() {
    const std::string& folder = flags_.checkpoint;
    if (folder.empty()) return 0;
    // A run that saves nothing may read a folder that cannot be written.
    saves_ = pipeloom::HasBackward(job_.schedule);
    if (saves_) PIPELOOM_RETURN_IF_ERROR(pipeline_->Claim(folder));
    PIPELOOM_ASSIGN_OR_RETURN(
        const pipeloom::LoadedCheckpoint loaded,
        pipeline_->Load(folder, *optimizer_, checkpoint_));
    if (loaded.step == 0) return 0;
    if (loaded.note != checkpoint_.note && !flags_.change_recipe) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "step %d in %s was trained with \"%s\", and this run has \"%s\"; "
          "pass --change-recipe if that is meant",
          loaded.step, folder, loaded.note, checkpoint_.note));
    }
    if (reference_)
      PIPELOOM_RETURN_IF_ERROR(
          reference_->Load(folder, Example(), checkpoint_));
    return loaded.step;
  }

  absl::Status TrainBetween(int64_t first, int64_t last) {
    const int skip_steps = first < last ? 1 : 0;
    std::optional<pipeloom::Tracer> tracer;
    if (!flags_.trace.empty()) tracer.emplace(pipeline_->executor());
    std::optional<pipeloom::Profiler> profiler;
    if (!flags_.profile.empty()) {
      profiler.emplace(pipeline_->executor(),
                       pipeloom::ProfilerOptions{.skip_steps = skip_steps});
    }

    for (int64_t step = first; step <= last; ++step) {
      const auto due = [&](int period) {
        return step == last || (period > 0 && step % period == 0);
      };
      PIPELOOM_ASSIGN_OR_RETURN(StepReport report, Step(step));
      if (flags_.validate_every > 0 && due(flags_.validate_every)) {
        PIPELOOM_ASSIGN_OR_RETURN(report.validation_loss, Validate());
      }
      // First, so that a kill leaves no saved step missing from the log.
      if (progress_) PIPELOOM_RETURN_IF_ERROR(progress_->Report(report));
      if (saves_ && due(flags_.checkpoint_every)) {
        PIPELOOM_RETURN_IF_ERROR(
            pipeline_->Save(flags_.checkpoint, *optimizer_, checkpoint_));
      }
    }

    if (tracer) {
      PIPELOOM_RETURN_IF_ERROR(tracer->Write(flags_.trace));
      if (rank_ == 0)
        Print(absl::StrCat("wrote ", flags_.trace, ", for Perfetto"));
    }
    if (!profiler) return absl::OkStatus();
    PIPELOOM_ASSIGN_OR_RETURN(const pipeloom::Costs costs, profiler->Gather());
    return rank_ == 0 ? WriteProfile(job_, costs, device_) : absl::OkStatus();
  }

  absl::StatusOr<StepReport> Step(int64_t step) {
    const double start = SynchronizedTime(device_);
    const pipeloom::Batch batch =
        job_.corpus.Training(step, job_.rows, device_);
    pipeloom::StepOptions options = {.token_count = TokensPerReplica()};
    if (flags_.clip > 0) options.max_grad_norm = flags_.clip;
    PIPELOOM_ASSIGN_OR_RETURN(const pipeloom::StepResult result,
                              pipeline_->Step(ShareOf(batch), options));
    // On a GPU, reading the loss would wait without the watchdog's verdict.
    PIPELOOM_RETURN_IF_ERROR(pipeline_->executor().Synchronize());
    StepReport report = {.step = step, .loss = result.loss.item<double>()};
    if (flags_.clip > 0) report.gradient_norm = result.grad_norm.item<double>();
    if (!std::isfinite(report.loss + report.gradient_norm.value_or(0))) {
      return absl::OutOfRangeError(absl::StrFormat(
          "the loss or the gradients of step %d are not finite; try a lower "
          "--learning-rate",
          step));
    }
    if (reference_) {
      reference_->Train(batch, report.loss);
      reference_->CompareGradients(*pipeline_);
      Update(reference_->optimizer(), step, flags_.learning_rate);
    }
    Update(*optimizer_, step, flags_.learning_rate);
    report.seconds = SynchronizedTime(device_) - start;
    return report;
  }

  absl::StatusOr<double> Validate() {
    const pipeloom::Batch batch = job_.corpus.Validation(job_.rows, device_);
    PIPELOOM_ASSIGN_OR_RETURN(
        const pipeloom::StepResult result,
        pipeline_->Evaluate(ShareOf(batch),
                            {.token_count = TokensPerReplica()}));
    PIPELOOM_RETURN_IF_ERROR(pipeline_->executor().Synchronize());
    const double loss = result.loss.item<double>();
    if (reference_) reference_->Evaluate(batch, loss);
    return loss;
  }

  // This pipeline's rows. Shares may differ, since the loss counts tokens.
  pipeloom::Batch ShareOf(const pipeloom::Batch& batch) const {
    const auto share = [&](const at::Tensor& rows) {
      return rows.tensor_split(flags_.data_parallel)[replica_];
    };
    return {.inputs = {share(batch.inputs[0])},
            .targets = {share(batch.targets[0])}};
  }

  double TokensPerReplica() const {
    return static_cast<double>(job_.rows) * flags_.model.context /
           flags_.data_parallel;
  }

  const Job& job_;
  const Flags& flags_;
  const Groups& groups_;
  const c10::Device device_;
  const int replica_;
  // In the whole job.
  const int rank_;

  const pipeloom::CheckpointOptions checkpoint_ = CheckpointOf(job_);
  bool saves_ = false;
  std::unique_ptr<pipeloom::Pipeline> pipeline_;
  std::unique_ptr<torch::optim::AdamW> optimizer_;
  std::optional<Reference> reference_;
  std::optional<Progress> progress_;
};

}  // namespace

absl::StatusOr<bool> Train(const Job& job, const Groups& groups) {
  Trainer trainer(job, groups);
  absl::StatusOr<bool> passed = pipeloom::Catching([&] {
    const c10::DeviceGuard guard(groups.pipeline->device());
    return trainer.Run();
  });
  if (!passed.ok()) {
    groups.pipeline->Abort(passed.status());
    if (groups.data_parallel) groups.data_parallel->Abort(passed.status());
  }
  return passed;
}

}  // namespace gpt
