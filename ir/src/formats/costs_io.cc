#include "pipeloom/ir/costs_io.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/parse_file.h"
#include "ir/src/formats/stated_costs.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/text.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;
using formats::StatedCosts;

constexpr int kCostsVersion = 1;

// Memory must never fall below where it was before a stage's F. It may end
// higher, if the file says so.
absl::Status CheckMemory(const Costs& costs, const char* item, int stage) {
  // Forgives values that were rounded to six digits.
  constexpr double kRounding = 1e-5;
  const double forward = costs.memory_forward[stage];
  const double input = costs.memory_input[stage];
  const double weight = costs.memory_weight[stage];
  const double slack =
      kRounding * (std::abs(forward) + std::abs(input) + std::abs(weight));
  const double left = forward + input + weight;
  if (std::min({forward, forward + input, left}) >= -slack)
    return absl::OkStatus();
  const bool uniform = costs.memory_forward.uniform() &&
                       costs.memory_input.uniform() &&
                       costs.memory_weight.uniform();
  const std::string remedy =
      forward < 0 ? R"(make "memory_forward" 0 or more)"
      : forward + input < -slack
          ? absl::StrFormat(R"(make "memory_input" %.10g or more)", 0 - forward)
          : absl::StrFormat(
                R"(give "memory_input" and "memory_weight" values that sum to %.10g)",
                0 - forward);
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s frees more memory than it takes: \"memory_forward\" is %.10g, "
      "\"memory_input\" %.10g and \"memory_weight\" %.10g; %s",
      uniform ? absl::StrCat("every ", item) : absl::StrCat(item, " ", stage),
      forward, input, weight, remedy));
}

// Frees what F takes and `other` has left.
PerStage Rest(const PerStage& forward, const PerStage& other, int stages) {
  const bool uniform = forward.uniform() && other.uniform();
  std::vector<double> rest(uniform ? 1 : stages);
  for (int stage = 0; stage < rest.size(); ++stage)
    rest[stage] = std::min(0.0, 0 - forward[stage] - other[stage]);
  return uniform ? PerStage(rest[0]) : PerStage(rest);
}

absl::Status SettleMemory(const StatedCosts& stated, const char* item,
                          int stages, Costs& costs) {
  if (!stated.contains("memory_weight")) {
    costs.memory_weight =
        Rest(costs.memory_forward, costs.memory_input, stages);
  } else if (!stated.contains("memory_input")) {
    costs.memory_input =
        Rest(costs.memory_forward, costs.memory_weight, stages);
  }
  for (int stage = 0; stage < stages; ++stage)
    PIPELOOM_RETURN_IF_ERROR(CheckMemory(costs, item, stage));
  return absl::OkStatus();
}

absl::Status CheckCostKey(const std::string& key, bool by_layer) {
  if (by_layer && key == "stages") {
    return absl::InvalidArgumentError(
        "this file holds layer ranges, where costs per layer are needed");
  }
  std::vector<std::string_view> known;
  for (const auto& field : formats::kCostFields)
    known.emplace_back(field.first);
  known.insert(known.end(), {"comm", "version"});
  if (by_layer) known.insert(known.end(), {"layers", "memory_checkpoint"});
  return CheckKey(key, known);
}

absl::StatusOr<StatedCosts> ParseStated(std::string_view bytes, bool by_layer) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(CheckIsObject(json));
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json, kCostsVersion));
  if (json.contains("stages"))
    PIPELOOM_RETURN_IF_ERROR(CheckCostKey("stages", by_layer));
  StatedCosts stated;
  for (const auto& [key, value] : json.items()) {
    PIPELOOM_RETURN_IF_ERROR(CheckCostKey(key, by_layer));
    std::vector<double> numbers;
    for (const Json& entry : value.is_array() ? value : Json::array({value})) {
      std::string what = Quoted(key);
      if (value.is_array())
        absl::StrAppend(&what, by_layer ? " of layer " : " of stage ",
                        numbers.size());
      PIPELOOM_ASSIGN_OR_RETURN(numbers.emplace_back(),
                                JsonNumber(entry, what));
    }
    stated.emplace(key,
                   value.is_array() ? PerStage(numbers) : PerStage(numbers[0]));
  }
  return stated;
}

// Takes the stated values as they are. The first list gives the layers' number.
absl::StatusOr<LayerCosts> TakeStated(const StatedCosts& stated,
                                      bool by_layer) {
  LayerCosts layers;
  for (const auto& [key, value] : stated) {
    PIPELOOM_RETURN_IF_ERROR(CheckCostKey(key, by_layer));
    if (value.values().empty())
      return absl::InvalidArgumentError(Quoted(key) + " is an empty list");
    if (!value.uniform() && (key == "comm" || key == "layers"))
      return absl::InvalidArgumentError(Quoted(key) +
                                        " must be a number, but is a list");
    if (key == "comm") layers.costs.comm = value[0];
    if (key == "memory_checkpoint") layers.memory_checkpoint = value;
  }
  const auto count = [&](const PerStage& value) {
    if (layers.num_layers == 0 && !value.uniform())
      layers.num_layers = static_cast<int>(value.values().size());
  };
  for (const auto& [key, field] : formats::kCostFields) {
    if (stated.contains(key)) count(layers.costs.*field = stated.at(key));
  }
  count(layers.memory_checkpoint);
  return layers;
}

Json CostToJson(const PerStage& cost) {
  return cost.uniform() ? Json(cost[0]) : Json(cost.values());
}

Json CostsToJson(const Costs& costs) {
  Json json = {{"comm", costs.comm}};
  for (const auto& [key, field] : formats::kCostFields)
    json[key] = CostToJson(costs.*field);
  return json;
}

}  // namespace

absl::StatusOr<Costs> formats::SettleCosts(const StatedCosts& stated) {
  PIPELOOM_ASSIGN_OR_RETURN(LayerCosts taken, TakeStated(stated, false));
  const int stages = std::max(taken.num_layers, 1);
  const char* first_list = nullptr;
  for (const auto& [key, field] : kCostFields) {
    const PerStage& cost = taken.costs.*field;
    if (cost.uniform()) continue;
    if (cost.values().size() != stages) {
      return absl::InvalidArgumentError(
          absl::StrFormat("\"%s\" lists %d stages, but \"%s\" lists %d",
                          first_list, stages, key, cost.values().size()));
    }
    first_list = key;
  }
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(taken.costs, stages));
  PIPELOOM_RETURN_IF_ERROR(SettleMemory(stated, "stage", stages, taken.costs));
  return taken.costs;
}

absl::StatusOr<LayerCosts> formats::SettleLayerCosts(
    const StatedCosts& stated) {
  PIPELOOM_ASSIGN_OR_RETURN(LayerCosts layers, TakeStated(stated, true));
  if (stated.contains("layers")) {
    PIPELOOM_ASSIGN_OR_RETURN(
        layers.num_layers,
        WholeNumber(stated.at("layers")[0], "layers", kMaxLayers));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckLayerCosts(layers));
  PIPELOOM_RETURN_IF_ERROR(
      SettleMemory(stated, "layer", layers.num_layers, layers.costs));
  return layers;
}

absl::StatusOr<Costs> ParseCosts(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const StatedCosts stated,
                            ParseStated(bytes, false));
  return formats::SettleCosts(stated);
}

absl::StatusOr<LayerCosts> ParseLayerCosts(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const StatedCosts stated, ParseStated(bytes, true));
  return formats::SettleLayerCosts(stated);
}

absl::StatusOr<Costs> ReadCosts(std::string_view path) {
  constexpr int64_t kMaxBytes = 64 << 20;
  return ParseFile(path, ParseCosts, kMaxBytes);
}

absl::StatusOr<LayerCosts> ReadLayerCosts(std::string_view path) {
  return ParseFile(path, ParseLayerCosts);
}

std::string SerializeCosts(const Costs& costs) {
  return DumpJson(CostsToJson(costs));
}

std::string SerializeLayerCosts(const LayerCosts& layers) {
  Json json = CostsToJson(layers.costs);
  json.update({{"version", kCostsVersion}, {"layers", layers.num_layers}});
  if (layers.knows_checkpoints())
    json["memory_checkpoint"] = CostToJson(layers.memory_checkpoint);
  return DumpJson(json);
}

}  // namespace pipeloom
