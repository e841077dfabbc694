#include "examples/train_gpt/checkpoint.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <iostream>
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
#include "examples/train_gpt/tensor_file.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

constexpr char kVersion[] = "1";
constexpr int kCheckpointsKept = 2;

absl::Status FileError(const char* verb, const fs::path& path,
                       const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "cannot %s %s: %s", verb, path.string(), error.message()));
}

// Other ranks may be removing things meanwhile, so errors only end the list.
std::vector<std::string> List(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  return names;
}

std::string Describe(const ModelFlags& model) {
  return absl::StrFormat(
      "--blocks %d --width %d --heads %d --context %d --vocabulary %d%s",
      model.blocks, model.width, model.heads, model.context, model.vocabulary,
      model.untied ? " --untied" : "");
}

bool IsLayerName(const std::string& name) {
  return name.starts_with("layer-") && name.find("-of-") != std::string::npos &&
         name.ends_with(".safetensors");
}

std::map<std::string, at::Tensor> StateOf(const Layer& layer) {
  std::map<std::string, at::Tensor> state;
  for (const Parameter& parameter : layer.parameters) {
    state[parameter.name] = parameter.value;
    state[parameter.name + ".mean"] = parameter.mean;
    state[parameter.name + ".square"] = parameter.square;
  }
  return state;
}

}  // namespace

Checkpoints::Checkpoints(const Flags& flags, std::string recipe)
    : folder_(flags.checkpoint),
      num_layers_(flags.model.num_layers()),
      model_(Describe(flags.model)),
      recipe_(std::move(recipe)),
      may_change_recipe_(flags.change_recipe) {}

fs::path Checkpoints::StepPath(int64_t step) const {
  return folder_ / absl::StrFormat("step-%08d", step);
}

fs::path Checkpoints::LayerPath(int64_t step, int layer) const {
  return StepPath(step) /
         absl::StrFormat("layer-%d-of-%d.safetensors", layer, num_layers_);
}

std::vector<int64_t> Checkpoints::Steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : List(folder_)) {
    int64_t step = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(name, "step-"), &step) && step > 0 &&
        folder_ / name == StepPath(step)) {
      steps.push_back(step);
    }
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

bool Checkpoints::IsFinished(int64_t step) const {
  std::error_code error;
  for (int layer = 0; layer < num_layers_; ++layer) {
    if (!fs::exists(LayerPath(step, layer), error)) return false;
  }
  return true;
}

std::vector<fs::path> Checkpoints::OwnFiles(int64_t step) const {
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

absl::Status Checkpoints::Remove(int64_t step) const {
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

// Damage is left for Load() to name. The earliest files name no run.
absl::Status Checkpoints::CheckOrigin(int64_t step) const {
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
  if (may_change_recipe_ || first["recipe"] == recipe_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s was trained with \"%s\", and this run has \"%s\"; "
                      "pass --change-recipe if that is meant",
                      StepPath(step).string(), first["recipe"], recipe_));
}

absl::StatusOr<int64_t> Checkpoints::Open() const {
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
  return 0;
}

absl::Status Checkpoints::LoadLayer(int64_t step, const Layer& layer) const {
  const std::string path = LayerPath(step, layer.index).string();
  const auto damaged = [&](absl::string_view why) {
    return absl::DataLossError(absl::StrCat(
        path, " is damaged: ", why,
        "; move its folder away to resume from the checkpoint before"));
  };
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::string bytes,
      pipeloom::ReadFile(path, std::numeric_limits<int64_t>::max() / 2));
  absl::StatusOr<TensorFile> file = ParseTensorFile(bytes);
  if (!file.ok()) return damaged(file.status().message());
  std::map<std::string, std::string>& metadata = file->metadata;
  if (metadata["version"] != kVersion) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is of version \"%s\", but this program reads only version %s", path,
        metadata["version"], kVersion));
  }
  if (metadata["model"] != model_) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is of the model \"%s\", not \"%s\"", path,
                        metadata["model"], model_));
  }
  if (metadata["step"] != absl::StrCat(step) ||
      metadata["layer"] != absl::StrCat(layer.index)) {
    return damaged(absl::StrCat("it holds layer ", metadata["layer"],
                                " of step ", metadata["step"]));
  }
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor] : StateOf(layer)) {
    const at::Tensor& stored = file->tensors[name];
    if (!stored.defined() || stored.sizes() != tensor.sizes()) {
      return damaged(absl::StrCat(name, " is missing or of another shape"));
    }
    tensor.copy_(stored);
  }
  return absl::OkStatus();
}

absl::Status Checkpoints::Load(int64_t step, const Segment& segment) const {
  for (const Layer& layer : segment.layers()) {
    PIPELOOM_RETURN_IF_ERROR(LoadLayer(step, layer));
  }
  return absl::OkStatus();
}

absl::Status Checkpoints::DiscardAfter(int64_t step) const {
  for (const int64_t later : Steps()) {
    if (later <= step) break;
    if (OwnFiles(later).empty()) continue;
    std::cerr << absl::StrCat("train_gpt: removing ", StepPath(later).string(),
                              ", which was never finished\n");
    PIPELOOM_RETURN_IF_ERROR(Remove(later));
  }
  return absl::OkStatus();
}

absl::Status Checkpoints::Save(int64_t step, const Segment& segment,
                               const std::string& run) const {
  std::error_code error;
  fs::create_directories(StepPath(step), error);
  PIPELOOM_RETURN_IF_ERROR(FileError("create", StepPath(step), error));
  for (const Layer& layer : segment.layers()) {
    const TensorFile file{.metadata = {{"version", kVersion},
                                       {"model", model_},
                                       {"recipe", recipe_},
                                       {"run", run},
                                       {"step", absl::StrCat(step)},
                                       {"layer", absl::StrCat(layer.index)}},
                          .tensors = StateOf(layer)};
    PIPELOOM_RETURN_IF_ERROR(pipeloom::WriteFile(
        LayerPath(step, layer.index).string(), Serialize(file)));
  }
  int finished = 0;
  for (const int64_t other : Steps()) {
    if (finished < kCheckpointsKept) {
      finished += IsFinished(other);
    } else {
      // Another rank may be doing the same, and what stays does no harm.
      Remove(other).IgnoreError();
    }
  }
  return absl::OkStatus();
}

}  // namespace gpt
