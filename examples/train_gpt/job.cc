#include "examples/train_gpt/job.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "examples/train_gpt/model.h"
#include "examples/train_gpt/profile.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/generate.h"

namespace gpt {
namespace {

constexpr int kDefaultRows = 16;
constexpr int64_t kMaxRows = 1 << 24;
constexpr int kMaxRanks = 1 << 24;

absl::StatusOr<pipeloom::LayerSplit> LoadSplit(const Flags& flags, int stages) {
  if (flags.layers.empty()) return SplitEvenly(flags.model, stages);
  PIPELOOM_ASSIGN_OR_RETURN(pipeloom::LayerSplit split,
                            pipeloom::ReadLayerSplit(flags.layers));
  if (split.num_stages() != stages) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d stages, but the schedule has %d",
                        flags.layers, split.num_stages(), stages));
  }
  if (split.num_layers() != flags.model.num_layers()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has %d layers, but the model has %d: the embedding, %d blocks and "
        "the output layer; tune on the per-layer file that --profile writes",
        flags.layers, split.num_layers(), flags.model.num_layers(),
        flags.model.blocks));
  }
  return split;
}

absl::Status CheckFiles(const Flags& flags) {
  std::vector<std::string> inputs = {flags.text, flags.layers,
                                     pipeloom::FileOfSource(flags.schedule)};
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator
           file(flags.checkpoint, error),
       end;
       !error && file != end; file.increment(error)) {
    if (file->path().extension() == ".safetensors")
      inputs.push_back(file->path().string());
  }
  const std::string per_layer =
      flags.profile.empty() ? "" : PerLayerPath(flags.profile);
  if (std::filesystem::is_regular_file(per_layer, error) &&
      !pipeloom::ReadLayerCosts(per_layer).ok()) {
    return absl::InvalidArgumentError(
        "cannot write " + per_layer +
        ": it holds something else than costs per layer");
  }
  // A profile may replace the costs that it improves on.
  PIPELOOM_RETURN_IF_ERROR(pipeloom::CheckOutputs(
      {flags.log, flags.trace, per_layer}, {flags.costs}));
  return pipeloom::CheckOutputs(
      {flags.log, flags.trace, flags.profile, per_layer}, inputs);
}

}  // namespace

absl::StatusOr<Job> LoadJob(const Flags& flags) {
  std::vector<std::string> warnings;
  PIPELOOM_ASSIGN_OR_RETURN(pipeloom::Schedule schedule,
                            pipeloom::LoadSchedule(flags.schedule, &warnings));
  for (const std::string& warning : warnings) {
    std::cerr << "train_gpt: warning: " + warning + "\n";
  }
  PIPELOOM_RETURN_IF_ERROR(pipeloom::Verify(schedule));
  if (int64_t{schedule.num_ranks()} * flags.data_parallel > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--data-parallel %d pipelines of %d make more than %d ranks",
        flags.data_parallel, schedule.num_ranks(), kMaxRanks));
  }
  if (!pipeloom::HasBackward(schedule) &&
      !(flags.trace.empty() && flags.profile.empty())) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--trace and --profile measure training steps, but %s has no backward",
        flags.schedule));
  }
  PIPELOOM_ASSIGN_OR_RETURN(pipeloom::LayerSplit split,
                            LoadSplit(flags, schedule.num_stages()));
  pipeloom::Costs costs;
  if (!flags.costs.empty()) {
    PIPELOOM_ASSIGN_OR_RETURN(costs, pipeloom::ReadCosts(flags.costs));
    PIPELOOM_RETURN_IF_ERROR(
        pipeloom::CheckCosts(costs, schedule.num_stages()));
  }
  const int64_t microbatches =
      int64_t{schedule.num_microbatches} * flags.data_parallel;
  const int rows = flags.batch.value_or(
      std::clamp<int64_t>(microbatches, kDefaultRows, kMaxRows));
  if (rows < microbatches) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a --batch of %d rows cannot fill %d microbatches",
                        rows, microbatches));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckFiles(flags));
  PIPELOOM_ASSIGN_OR_RETURN(
      Corpus corpus,
      Corpus::Load(flags.text, flags.model.context, flags.model.seed));
  return Job{.flags = flags,
             .schedule = std::move(schedule),
             .split = std::move(split),
             .costs = std::move(costs),
             .corpus = std::move(corpus),
             .rows = rows};
}

}  // namespace gpt
