#include "pipeloom/ir/layers_io.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "ir/src/formats/cost_json.h"
#include "ir/src/formats/parse_file.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/strings.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr char kSplitFormat[] = "pipeloom.layers";
constexpr int kLayersVersion = 1;

// Each key that takes a list, with its field. `Layers` is LayerCosts, const or
// not.
template <typename Layers>
auto FieldsOf(Layers& layers) {
  std::vector<std::pair<const char*, decltype(&layers.memory_checkpoint)>>
      fields;
  for (const auto& [key, field] : formats::kCostFields)
    fields.emplace_back(key, &(layers.costs.*field));
  fields.emplace_back("memory_checkpoint", &layers.memory_checkpoint);
  return fields;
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

}  // namespace

absl::StatusOr<LayerCosts> ParseLayerCosts(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(formats::CheckVersion(json, kLayersVersion));
  if (json.is_object() && json.contains("stages")) {
    return absl::InvalidArgumentError(
        "this file holds layer ranges, where costs per layer are needed");
  }
  PIPELOOM_RETURN_IF_ERROR(
      CheckKeys(json, {"version", "layers", "forward", "backward_input",
                       "backward_weight", "comm", "memory_forward",
                       "memory_input", "memory_weight", "memory_checkpoint"}));
  LayerCosts layers;
  for (const auto& [key, field] : FieldsOf(layers)) {
    if (!json.contains(key)) continue;
    PIPELOOM_ASSIGN_OR_RETURN(*field,
                              formats::ParsePerStage(json[key], key, "layer"));
    if (layers.num_layers == 0 && !field->uniform()) {
      layers.num_layers = static_cast<int>(field->values().size());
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
  return ParseFile(path, ParseLayerCosts);
}

std::string SerializeLayerCosts(const LayerCosts& layers) {
  std::string text =
      absl::StrCat("{\n  \"version\": ", kLayersVersion,
                   ",\n  \"layers\": ", layers.num_layers,
                   ",\n  \"comm\": ", formats::ToJson(layers.costs.comm));
  for (const auto& [key, field] : FieldsOf(layers)) {
    absl::StrAppend(&text, ",\n  \"", key, "\": ", formats::ToJson(*field));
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
  PIPELOOM_RETURN_IF_ERROR(formats::CheckVersion(json, kLayersVersion));
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(json, {"format", "version", "stages"}));
  if (!json.contains("stages") || !json["stages"].is_array()) {
    return absl::InvalidArgumentError("stages must be a list");
  }
  LayerSplit split;
  for (const Json& stage : json["stages"]) {
    const absl::StatusOr<LayerRange> range = ParseRange(stage);
    if (!range.ok()) {
      return WithPlace(absl::StrCat("stage ", split.num_stages()),
                       range.status());
    }
    split.stages.push_back(*range);
  }
  PIPELOOM_RETURN_IF_ERROR(CheckLayerSplit(split));
  return split;
}

absl::StatusOr<LayerSplit> ReadLayerSplit(std::string_view path) {
  return ParseFile(path, ParseLayerSplit);
}

std::string SerializeLayerSplit(const LayerSplit& split) {
  const auto stage = [](std::string* out, const LayerRange& range) {
    absl::StrAppendFormat(out, R"(  {"begin": %d, "end": %d, "recompute": %s})",
                          range.begin, range.end,
                          range.recompute ? "true" : "false");
  };
  return absl::StrFormat(
      "{\"format\": \"%s\", \"version\": %d, \"stages\": [\n%s\n]}\n",
      kSplitFormat, kLayersVersion, absl::StrJoin(split.stages, ",\n", stage));
}

}  // namespace pipeloom
