#include "pipeloom/ir/layers.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/json.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr char kSplitFormat[] = "pipeloom.layers";
constexpr int kVersion = 1;
constexpr int kMaxLayers = 1 << 16;
// Small enough that the sum over a stage passes CheckCosts().
constexpr double kLargest = 1e90;

template <typename Value>
struct Field {
  const char* key;
  Value* value;
  bool may_be_negative = false;
};

// `Layers` is LayerCosts, const or not.
template <typename Layers>
auto FieldsOf(Layers& layers) {
  using Value = std::remove_reference_t<decltype((layers.memory_checkpoint))>;
  auto& costs = layers.costs;
  return std::vector<Field<Value>>{
      {"forward", &costs.forward},
      {"backward_input", &costs.backward_input},
      {"backward_weight", &costs.backward_weight},
      {"memory_forward", &costs.memory_forward, true},
      {"memory_input", &costs.memory_input, true},
      {"memory_weight", &costs.memory_weight, true},
      {"memory_checkpoint", &layers.memory_checkpoint}};
}

absl::StatusOr<int> ParseCount(const Json& object, const std::string& key) {
  if (!object.contains(key)) {
    return absl::InvalidArgumentError(absl::StrCat(key, " is missing"));
  }
  PIPELOOM_ASSIGN_OR_RETURN(const double value, JsonNumber(object[key], key));
  if (value < 0 || value > kMaxLayers || value != std::floor(value)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is %g, not a whole number from 0 to %d", key, value, kMaxLayers));
  }
  return static_cast<int>(value);
}

absl::Status CheckVersion(const Json& object) {
  if (!object.is_object() || !object.contains("version")) {
    return absl::OkStatus();
  }
  PIPELOOM_ASSIGN_OR_RETURN(const int version, ParseCount(object, "version"));
  if (version == kVersion) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "this release of pipeloom reads version %d, not %d", kVersion, version));
}

absl::StatusOr<PerStage> ParsePerLayer(const Json& value, const char* key) {
  if (!value.is_array()) {
    PIPELOOM_ASSIGN_OR_RETURN(const double number, JsonNumber(value, key));
    return PerStage(number);
  }
  std::vector<double> numbers;
  for (const Json& entry : value) {
    PIPELOOM_ASSIGN_OR_RETURN(
        const double number,
        JsonNumber(entry, absl::StrCat(key, " of layer ", numbers.size())));
    numbers.push_back(number);
  }
  return PerStage(std::move(numbers));
}

// A layer may become a stage, so its memory follows a costs file's rules.
absl::Status SettleMemory(const Json& json, Costs& costs) {
  Json memory = Json::object();
  for (const char* key : {"memory_forward", "memory_input", "memory_weight"}) {
    if (json.contains(key)) memory[key] = json[key];
  }
  const absl::StatusOr<Costs> settled = ParseCosts(memory.dump());
  if (!settled.ok()) {
    return absl::InvalidArgumentError(
        absl::StrReplaceAll(settled.status().message(), {{"stage", "layer"}}));
  }
  costs.memory_input = settled->memory_input;
  costs.memory_weight = settled->memory_weight;
  return absl::OkStatus();
}

absl::StatusOr<LayerRange> ParseRange(const Json& object) {
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(object, {"begin", "end", "recompute"}));
  LayerRange range;
  PIPELOOM_ASSIGN_OR_RETURN(range.begin, ParseCount(object, "begin"));
  PIPELOOM_ASSIGN_OR_RETURN(range.end, ParseCount(object, "end"));
  if (const auto found = object.find("recompute"); found != object.end()) {
    if (!found->is_boolean()) {
      return absl::InvalidArgumentError("recompute must be true or false");
    }
    range.recompute = found->get<bool>();
  }
  return range;
}

absl::Status At(const std::string& place, const absl::Status& status) {
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

template <typename T>
absl::StatusOr<T> Read(std::string_view path,
                       absl::StatusOr<T> (*parse)(std::string_view)) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<T> result = parse(bytes);
  if (!result.ok()) return At(DisplayName(path), result.status());
  return result;
}

}  // namespace

absl::Status CheckLayerCosts(const LayerCosts& layers) {
  if (layers.num_layers < 1 || layers.num_layers > kMaxLayers) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there are %d layers, where 1 to %d are needed; give \"layers\", or a "
        "list with a cost for each",
        layers.num_layers, kMaxLayers));
  }
  for (const auto& [key, field, may_be_negative] : FieldsOf(layers)) {
    const std::vector<double>& values = field->values();
    if (!field->uniform() && values.size() != layers.num_layers) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s has %d entries, but there are %d layers", key,
                          values.size(), layers.num_layers));
    }
    for (int layer = 0; layer < values.size(); ++layer) {
      const double value = values[layer];
      const char* fault = nullptr;
      if (value < 0 && !may_be_negative) fault = "negative";
      if (std::abs(value) > kLargest) fault = "too large";
      if (!std::isfinite(value)) fault = "not finite";
      if (fault == nullptr) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          key, field->uniform() ? "" : absl::StrCat(" of layer ", layer),
          " is ", value, ", which is ", fault));
    }
  }
  return CheckCosts(layers.costs, layers.num_layers);
}

absl::Status CheckLayerSplit(const LayerSplit& split) {
  if (split.stages.empty()) {
    return absl::InvalidArgumentError("there are no stages");
  }
  int next = 0;
  for (int stage = 0; stage < split.num_stages(); ++stage) {
    const LayerRange& range = split.stages[stage];
    if (range.begin != next || range.end <= range.begin) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "stage %d has begin %d and end %d; it must begin at layer %d and end "
          "after that",
          stage, range.begin, range.end, next));
    }
    next = range.end;
  }
  return absl::OkStatus();
}

LayerSplit EvenSplit(int num_layers, int num_stages) {
  LayerSplit split;
  for (int stage = 0; stage < num_stages; ++stage) {
    const int begin = split.num_layers();
    const int count = (num_layers + num_stages - 1 - stage) / num_stages;
    split.stages.push_back({begin, begin + count});
  }
  return split;
}

Costs StageCosts(const LayerCosts& layers, const LayerSplit& split) {
  const auto sums = [&](const PerStage& field) {
    std::vector<double> totals(split.num_stages());
    for (int stage = 0; stage < split.num_stages(); ++stage) {
      const LayerRange& range = split.stages[stage];
      for (int i = range.begin; i < range.end; ++i) totals[stage] += field[i];
    }
    return totals;
  };
  const Costs& costs = layers.costs;
  std::vector<double> forward = sums(costs.forward);
  std::vector<double> input = sums(costs.backward_input);
  std::vector<double> memory_forward = sums(costs.memory_forward);
  std::vector<double> memory_input = sums(costs.memory_input);
  for (int stage = 0; stage < split.num_stages(); ++stage) {
    if (!split.stages[stage].recompute) continue;
    const double kept = layers.memory_checkpoint[split.stages[stage].begin];
    input[stage] += forward[stage];
    memory_input[stage] += memory_forward[stage] - kept;
    memory_forward[stage] = kept;
  }
  return {.forward = std::move(forward),
          .backward_input = std::move(input),
          .backward_weight = sums(costs.backward_weight),
          .comm = costs.comm,
          .memory_forward = std::move(memory_forward),
          .memory_input = std::move(memory_input),
          .memory_weight = sums(costs.memory_weight)};
}

absl::StatusOr<LayerCosts> ParseLayerCosts(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json));
  if (json.is_object() && json.contains("stages")) {
    return absl::InvalidArgumentError(
        "this file holds layer ranges, where costs per layer are needed");
  }
  PIPELOOM_RETURN_IF_ERROR(
      CheckKeys(json, {"version", "layers", "forward", "backward_input",
                       "backward_weight", "comm", "memory_forward",
                       "memory_input", "memory_weight", "memory_checkpoint"}));
  LayerCosts layers;
  for (const auto& field : FieldsOf(layers)) {
    if (!json.contains(field.key)) continue;
    PIPELOOM_ASSIGN_OR_RETURN(*field.value,
                              ParsePerLayer(json[field.key], field.key));
    if (layers.num_layers == 0 && !field.value->uniform()) {
      layers.num_layers = static_cast<int>(field.value->values().size());
    }
  }
  if (json.contains("layers")) {
    PIPELOOM_ASSIGN_OR_RETURN(layers.num_layers, ParseCount(json, "layers"));
  }
  if (json.contains("comm")) {
    PIPELOOM_ASSIGN_OR_RETURN(layers.costs.comm,
                              JsonNumber(json["comm"], "comm"));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckLayerCosts(layers));
  PIPELOOM_RETURN_IF_ERROR(SettleMemory(json, layers.costs));
  return layers;
}

absl::StatusOr<LayerCosts> ReadLayerCosts(std::string_view path) {
  return Read(path, ParseLayerCosts);
}

std::string SerializeLayerCosts(const LayerCosts& layers) {
  const auto number = [](std::string* out, double value) {
    out->append(Json(value).dump());
  };
  std::string text =
      absl::StrCat("{\n  \"version\": ", kVersion,
                   ",\n  \"layers\": ", layers.num_layers, ",\n  \"comm\": ");
  number(&text, layers.costs.comm);
  for (const auto& field : FieldsOf(layers)) {
    const std::string list = absl::StrJoin(field.value->values(), ", ", number);
    absl::StrAppend(&text, ",\n  \"", field.key,
                    "\": ", field.value->uniform() ? list : "[" + list + "]");
  }
  return text + "\n}\n";
}

absl::StatusOr<LayerSplit> ParseLayerSplit(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  if (!json.contains("format") || json["format"] != kSplitFormat) {
    return absl::InvalidArgumentError(absl::StrCat(
        "this is not a file of layer ranges, which has \"format\": \"",
        kSplitFormat, "\"; `pipeloom tune --layers` writes one"));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json));
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(json, {"format", "version", "stages"}));
  if (!json.contains("stages") || !json["stages"].is_array()) {
    return absl::InvalidArgumentError("stages must be a list");
  }
  LayerSplit split;
  for (const Json& stage : json["stages"]) {
    const absl::StatusOr<LayerRange> range = ParseRange(stage);
    if (!range.ok()) {
      return At(absl::StrCat("stage ", split.num_stages()), range.status());
    }
    split.stages.push_back(*range);
  }
  PIPELOOM_RETURN_IF_ERROR(CheckLayerSplit(split));
  return split;
}

absl::StatusOr<LayerSplit> ReadLayerSplit(std::string_view path) {
  return Read(path, ParseLayerSplit);
}

std::string SerializeLayerSplit(const LayerSplit& split) {
  const auto stage = [](std::string* out, const LayerRange& range) {
    absl::StrAppendFormat(out, R"(  {"begin": %d, "end": %d, "recompute": %s})",
                          range.begin, range.end,
                          range.recompute ? "true" : "false");
  };
  return absl::StrFormat(
      "{\"format\": \"%s\", \"version\": %d, \"stages\": [\n%s\n]}\n",
      kSplitFormat, kVersion, absl::StrJoin(split.stages, ",\n", stage));
}

}  // namespace pipeloom
