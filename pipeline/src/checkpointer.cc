#include "pipeline/src/checkpointer.h"

#include <algorithm>
#include <optional>
#include <system_error>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "pipeline/src/layer_state.h"
#include "pipeline/src/rows.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {

Checkpointer::Use& Checkpointer::UseOf(const std::string& path) {
  std::error_code error;
  return uses_[(std::filesystem::absolute(path, error) / "")
                   .lexically_normal()];
}

CheckpointFolder Checkpointer::FolderOf(
    const std::string& path, const CheckpointOptions& options) const {
  return {path, stored_as_.back() + 1,
          options.model.empty() ? model_ : options.model};
}

absl::StatusOr<std::string> Checkpointer::Claim(const std::string& path) {
  Use& use = UseOf(path);
  if (!use.run.empty()) return use.run;
  PIPELOOM_RETURN_IF_ERROR(company_.Agree([&]() -> absl::Status {
    if (!company_.leads() || use.lock) return absl::OkStatus();
    PIPELOOM_ASSIGN_OR_RETURN(use.lock, FolderLock::Take(path));
    return absl::OkStatus();
  }()));
  PIPELOOM_ASSIGN_OR_RETURN(use.run, FolderLock::AgreeOnRun(path, company_));
  return use.run;
}

absl::Status Checkpointer::MakeRoom(const std::string& path,
                                    const CheckpointFolder& folder) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::optional<int64_t> newest,
                            folder.Newest());
  const int64_t step = executor_.step();
  if (newest &&
      (*newest > step || (*newest == step && UseOf(path).step != step))) {
    return absl::AlreadyExistsError(absl::StrCat(
        path, " holds a checkpoint of step ", *newest, ", and this is step ",
        step, "; load it first, or save to another folder"));
  }
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> removed,
                            folder.DiscardAfter(newest.value_or(-1)));
  for (const std::string& each : removed) {
    if (say_)
      say_(absl::StrCat("Removed ", each, ", which was never finished."));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::WriteParts(
    const CheckpointFolder& folder, const torch::optim::Optimizer& optimizer) {
  for (const auto& [number, layer] : layers_) {
    if (company_.replica() > 0 || !Continues(number)) continue;
    PIPELOOM_RETURN_IF_ERROR(folder.WritePart(
        executor_.step(), number, StoreLayer(*layer.ptr(), optimizer)));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::WriteLayers(
    const CheckpointFolder& folder, const torch::optim::Optimizer& optimizer,
    const std::map<std::string, std::string>& metadata) {
  const int64_t step = executor_.step();
  for (const auto& [number, layer] : layers_) {
    if (company_.replica() > 0 || Continues(number)) continue;
    TensorFile file = {metadata};
    JoinRows(StoreLayer(*layer.ptr(), optimizer), file);
    for (int later = number + 1; Continues(later); ++later) {
      PIPELOOM_ASSIGN_OR_RETURN(const TensorFile part,
                                folder.TakePart(step, later));
      JoinRows(part, file);
    }
    PIPELOOM_RETURN_IF_ERROR(
        folder.Write(step, stored_as_[number], std::move(file)));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Save(const std::string& path,
                                const torch::optim::Optimizer& optimizer,
                                const CheckpointOptions& options) {
  if (options.keep < 1)
    return absl::InvalidArgumentError("keep must be at least 1");
  // A step that has failed on the device must not be saved.
  PIPELOOM_RETURN_IF_ERROR(executor_.Synchronize());
  PIPELOOM_ASSIGN_OR_RETURN(const std::string run, Claim(path));
  const CheckpointFolder folder = FolderOf(path, options);
  PIPELOOM_RETURN_IF_ERROR(company_.Agree(
      company_.leads() ? MakeRoom(path, folder) : absl::OkStatus()));
  Use& use = UseOf(path);
  const int64_t step = executor_.step();
  // Saved again, a checkpoint keeps its run, so that it is whole throughout.
  const std::string name = use.step == step ? use.step_run : run;
  PIPELOOM_RETURN_IF_ERROR(
      company_.Agree(Catching([&] { return WriteParts(folder, optimizer); })));
  PIPELOOM_RETURN_IF_ERROR(company_.Agree(Catching([&] {
    return WriteLayers(folder, optimizer,
                       {{"recipe", options.note},
                        {"run", name},
                        {"seed", absl::StrCat(seed_)}});
  })));
  use.step = step;
  use.step_run = name;
  if (company_.leads()) folder.KeepNewest(options.keep);
  return company_.Agree(absl::OkStatus());
}

absl::StatusOr<LoadedCheckpoint> Checkpointer::Load(
    const std::string& path, torch::optim::Optimizer& optimizer,
    const CheckpointOptions& options) {
  const CheckpointFolder folder = FolderOf(path, options);
  const absl::StatusOr<std::optional<int64_t>> newest = folder.Newest();
  const int64_t step = newest.value_or(std::nullopt).value_or(-1);
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> steps,
                            newest.ok() ? company_.Gather(absl::StrCat(step))
                                        : company_.Gather(newest.status()));
  if (std::ranges::count(steps, steps[0]) < std::ssize(steps)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the ranks do not all see the same checkpoints in ", path));
  }
  if (step < 0) return LoadedCheckpoint();

  PIPELOOM_RETURN_IF_ERROR(company_.Agree([&]() -> absl::Status {
    for (const auto& entry : layers_) {
      PIPELOOM_ASSIGN_OR_RETURN(TensorFile file,
                                folder.Read(step, stored_as_[entry.first]));
      const absl::Status status = Catching([&] {
        CutRows(*entry.second.ptr(), file);
        RestoreLayer(std::move(file), *entry.second.ptr(), optimizer);
        return absl::OkStatus();
      });
      if (status.ok()) continue;
      return absl::InvalidArgumentError(
          absl::StrCat(folder.LayerPath(step, stored_as_[entry.first]).string(),
                       ": ", status.message()));
    }
    return absl::OkStatus();
  }()));
  auto metadata = ReadMetadata(folder.LayerPath(step, 0).string());
  if (uint64_t seed = 0; absl::SimpleAtoi(metadata["seed"], &seed))
    seed_ = seed;
  executor_.Resume(step, seed_);
  Use& use = UseOf(path);
  use.step = step;
  use.step_run = metadata["run"];
  return LoadedCheckpoint{step, metadata["recipe"]};
}

}  // namespace pipeloom::internal
