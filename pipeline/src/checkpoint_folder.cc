#include "pipeline/src/checkpoint_folder.h"

#include <algorithm>
#include <limits>
#include <map>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

namespace fs = std::filesystem;

// Version 1 has only the weights and the two running means of AdamW.
constexpr char kVersion[] = "2";
constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max() / 2;

absl::Status FileError(const char* verb, const fs::path& path,
                       const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "cannot %s %s: %s", verb, path.string(), error.message()));
}

absl::Status WriteWithFolder(const fs::path& path, const TensorFile& file) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  PIPELOOM_RETURN_IF_ERROR(FileError("create", path.parent_path(), error));
  return WriteFile(path.string(), Serialize(file));
}

// An error only ends the list.
std::vector<std::string> List(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  return names;
}

bool IsLayerName(const std::string& name) {
  return name.starts_with("layer-") && name.find("-of-") != std::string::npos &&
         name.ends_with(".safetensors");
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path folder, int num_layers,
                                   std::string model)
    : folder_(std::move(folder)),
      num_layers_(num_layers),
      model_(std::move(model)) {}

fs::path CheckpointFolder::StepPath(int64_t step) const {
  return folder_ / absl::StrFormat("step-%08d", step);
}

fs::path CheckpointFolder::LayerPath(int64_t step, int layer) const {
  return StepPath(step) /
         absl::StrFormat("layer-%d-of-%d.safetensors", layer, num_layers_);
}

std::vector<int64_t> CheckpointFolder::Steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : List(folder_)) {
    int64_t step = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(name, "step-"), &step) &&
        step >= 0 && folder_ / name == StepPath(step)) {
      steps.push_back(step);
    }
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

bool CheckpointFolder::IsFinished(int64_t step) const {
  std::error_code error;
  for (int layer = 0; layer < num_layers_; ++layer) {
    if (!fs::exists(LayerPath(step, layer), error)) return false;
  }
  return true;
}

std::vector<fs::path> CheckpointFolder::OwnFiles(int64_t step) const {
  std::vector<fs::path> files;
  for (const std::string& name : List(StepPath(step))) {
    const fs::path path = StepPath(step) / name;
    const bool is_draft =
        name.starts_with(".pipeloom-") && name.ends_with(".tmp");
    if (is_draft ||
        (IsLayerName(name) && ReadMetadata(path.string())["model"] == model_))
      files.push_back(path);
  }
  return files;
}

absl::Status CheckpointFolder::Remove(int64_t step) const {
  std::error_code error;
  // What a link leads to is another run's.
  if (fs::is_symlink(StepPath(step), error)) return absl::OkStatus();
  const std::vector<fs::path> files = OwnFiles(step);
  for (const fs::path& file : files) {
    fs::remove(file, error);
    PIPELOOM_RETURN_IF_ERROR(FileError("remove", file, error));
  }
  // This fails if anything else is in it.
  if (!files.empty()) fs::remove(StepPath(step), error);
  return absl::OkStatus();
}

// Damage is left for Read() to name. The earliest files name no run.
absl::Status CheckpointFolder::CheckOrigin(int64_t step) const {
  auto first = ReadMetadata(LayerPath(step, 0).string());
  if (first["model"] != model_) return absl::OkStatus();
  for (int layer = 1; layer < num_layers_; ++layer) {
    auto other = ReadMetadata(LayerPath(step, layer).string());
    if (other["model"] == model_ &&
        (other["run"] != first["run"] || other["recipe"] != first["recipe"])) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is of another run than %s", LayerPath(step, layer).string(),
          LayerPath(step, 0).string()));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<int64_t>> CheckpointFolder::Newest() const {
  const std::string depth = absl::StrCat("-of-", num_layers_, ".safetensors");
  int unfinished = 0;
  for (const int64_t step : Steps()) {
    const bool is_finished = IsFinished(step);
    const std::vector<fs::path> own = OwnFiles(step);
    for (const std::string& name : List(StepPath(step))) {
      const fs::path path = StepPath(step) / name;
      if (IsLayerName(name) &&
          (!name.ends_with(depth) ||
           (!is_finished && std::ranges::count(own, path) == 0))) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "%s is of another model than \"%s\"", path.string(), model_));
      }
    }
    if (is_finished) {
      PIPELOOM_RETURN_IF_ERROR(CheckOrigin(step));
      return step;
    }
    if (std::error_code error;
        !fs::is_directory(fs::symlink_status(StepPath(step), error))) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s is a file or a link, where a later checkpoint "
                          "may go; move it away",
                          StepPath(step).string()));
    }
    // A kill leaves only one.
    if (!own.empty() && ++unfinished > 1) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s and a later checkpoint each lack layers, as when ranks have "
          "saved to different disks; bring their files together",
          StepPath(step).string()));
    }
  }
  return std::nullopt;
}

absl::StatusOr<TensorFile> CheckpointFolder::Read(int64_t step,
                                                  int layer) const {
  const std::string path = LayerPath(step, layer).string();
  const auto damaged = [&](absl::string_view why) {
    return absl::DataLossError(absl::StrCat(
        path, " is damaged: ", why,
        "; move its folder away to resume from the checkpoint before"));
  };
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kAnySize));
  absl::StatusOr<TensorFile> file = ParseTensorFile(bytes);
  if (!file.ok()) return damaged(file.status().message());
  std::map<std::string, std::string>& metadata = file->metadata;
  if (metadata["version"] != "1" && metadata["version"] != kVersion) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is of version \"%s\", and this release reads up to version %s",
        path, metadata["version"], kVersion));
  }
  if (metadata["model"] != model_) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is of the model \"%s\", not \"%s\"", path,
                        metadata["model"], model_));
  }
  if (metadata["step"] != absl::StrCat(step) ||
      metadata["layer"] != absl::StrCat(layer)) {
    return damaged(absl::StrCat("it holds layer ", metadata["layer"],
                                " of step ", metadata["step"]));
  }
  return file;
}

absl::Status CheckpointFolder::Write(int64_t step, int layer,
                                     TensorFile file) const {
  file.metadata.insert({{"version", kVersion},
                        {"model", model_},
                        {"step", absl::StrCat(step)},
                        {"layer", absl::StrCat(layer)}});
  return WriteWithFolder(LayerPath(step, layer), file);
}

// It counts as a draft, so that what a kill leaves is removed.
fs::path CheckpointFolder::PartPath(int64_t step, int number) const {
  return StepPath(step) / absl::StrCat(".pipeloom-part-", number, ".tmp");
}

absl::Status CheckpointFolder::WritePart(int64_t step, int number,
                                         const TensorFile& file) const {
  return WriteWithFolder(PartPath(step, number), file);
}

absl::StatusOr<TensorFile> CheckpointFolder::TakePart(int64_t step,
                                                      int number) const {
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::string bytes,
      ReadFile(PartPath(step, number).string(), kAnySize));
  std::error_code ignored;
  fs::remove(PartPath(step, number), ignored);
  return ParseTensorFile(bytes);
}

absl::StatusOr<std::vector<std::string>> CheckpointFolder::DiscardAfter(
    int64_t step) const {
  std::vector<std::string> removed;
  for (const int64_t later : Steps()) {
    if (later <= step) break;
    if (OwnFiles(later).empty()) continue;
    removed.push_back(StepPath(later).string());
    PIPELOOM_RETURN_IF_ERROR(Remove(later));
  }
  return removed;
}

void CheckpointFolder::KeepNewest(int count) const {
  for (const int64_t step : Steps()) {
    if (count > 0) {
      count -= IsFinished(step) ? 1 : 0;
    } else {
      // What stays does no harm.
      Remove(step).IgnoreError();
    }
  }
}

}  // namespace pipeloom::internal
