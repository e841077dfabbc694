#include "pipeloom/ir/costs_io.h"

#include <algorithm>
#include <array>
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

constexpr int kCostsVersion = 2;
constexpr char kUnits[] = "ms, bytes";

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
  if (!stated.numbers.contains("memory_weight")) {
    costs.memory_weight =
        Rest(costs.memory_forward, costs.memory_input, stages);
  } else if (!stated.numbers.contains("memory_input")) {
    costs.memory_input =
        Rest(costs.memory_forward, costs.memory_weight, stages);
  }
  for (int stage = 0; stage < stages; ++stage) {
    PIPELOOM_RETURN_IF_ERROR(CheckMemory(costs, item, stage));
    if (costs.tied_copy[stage] >
        (1 + 1e-5) * (costs.weights[stage] + costs.gradients[stage] +
                      costs.optimizer_state[stage])) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "\"tied_copy\" of %s %d is more than its weights, gradients and "
          "optimiser state",
          item, stage));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCostKey(const std::string& key, bool by_layer) {
  if (by_layer && key == "stages") {
    return absl::InvalidArgumentError(
        "this file holds layer ranges, where costs per layer are needed");
  }
  if (key == "model_type") {
    return absl::InvalidArgumentError(
        "this file is a model's config, which `pipeloom estimate` turns into "
        "costs");
  }
  constexpr std::array<std::string_view, 5> kOfLayers = {
      "layers", "memory_checkpoint", "memory_shared", "memory_loss", "kinds"};
  std::vector<std::string_view> known;
  for (const auto& field : kCostFields) known.emplace_back(field.key);
  for (const auto& field : formats::kCostNumbers)
    known.emplace_back(field.first);
  known.insert(known.end(), {"ranks_per_node", "units", "version"});
  if (by_layer) known.insert(known.end(), kOfLayers.begin(), kOfLayers.end());
  absl::Status status = CheckKey(key, known);
  if (status.ok() || std::ranges::count(kOfLayers, key) == 0) return status;
  return absl::InvalidArgumentError(
      absl::StrCat("unknown key ", Quoted(key),
                   ": this file holds costs per layer, which --layers takes"));
}

absl::StatusOr<StatedCosts> ParseStated(std::string_view bytes, bool by_layer) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(CheckIsObject(json));
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json, kCostsVersion));
  for (const char* telling : {"stages", "layers", "model_type"}) {
    if (json.contains(telling))
      PIPELOOM_RETURN_IF_ERROR(CheckCostKey(telling, by_layer));
  }
  StatedCosts stated;
  for (const auto& [key, value] : json.items()) {
    PIPELOOM_RETURN_IF_ERROR(CheckCostKey(key, by_layer));
    if (formats::IsTextKey(key)) {
      if (!value.is_string())
        return absl::InvalidArgumentError(Quoted(key) + " must be a string");
      stated.texts[key] = value.get<std::string>();
      continue;
    }
    std::vector<double> numbers;
    for (const Json& entry : value.is_array() ? value : Json::array({value})) {
      std::string what = Quoted(key);
      if (value.is_array())
        absl::StrAppend(&what, by_layer ? " of layer " : " of stage ",
                        numbers.size());
      PIPELOOM_ASSIGN_OR_RETURN(numbers.emplace_back(),
                                JsonNumber(entry, what));
    }
    stated.numbers.emplace(
        key, value.is_array() ? PerStage(numbers) : PerStage(numbers[0]));
  }
  return stated;
}

// Takes the stated values as they are. The first list gives the layers' number.
absl::StatusOr<LayerCosts> TakeStated(const StatedCosts& stated,
                                      bool by_layer) {
  LayerCosts layers;
  Costs& costs = layers.costs;
  for (const auto& [key, text] : stated.texts) {
    PIPELOOM_RETURN_IF_ERROR(CheckCostKey(key, by_layer));
    if (key == "kinds") layers.kinds = text;
    if (key == "units" && text != kUnits) {
      return absl::InvalidArgumentError(absl::StrFormat(
          R"("units" is %s; convert the values to "%s", or leave the key out)",
          Quoted(text), kUnits));
    }
  }
  // A part that a file with units leaves out is zero.
  costs.has_units = stated.texts.contains("units");
  for (const CostField& field : kCostFields) {
    if (costs.has_units) costs.*field.member = 0.0;
  }
  for (const auto& [key, value] : stated.numbers) {
    PIPELOOM_RETURN_IF_ERROR(CheckCostKey(key, by_layer));
    if (value.values().empty())
      return absl::InvalidArgumentError(Quoted(key) + " is an empty list");
  }
  auto left = stated.numbers;
  const auto take = [&](const char* key, PerStage& value) {
    const auto found = left.extract(key);
    if (found.empty()) return;
    value = found.mapped();
    if (layers.num_layers == 0 && !value.uniform())
      layers.num_layers = static_cast<int>(value.values().size());
  };
  for (const CostField& field : kCostFields)
    take(field.key, costs.*field.member);
  take("memory_checkpoint", layers.memory_checkpoint);
  take("memory_shared", layers.memory_shared);
  if (layers.num_layers == 0)
    layers.num_layers = static_cast<int>(layers.kinds.size());
  for (const auto& [key, value] : left) {
    if (!value.uniform())
      return absl::InvalidArgumentError(Quoted(key) +
                                        " must be a number, but is a list");
    for (const auto& [name, member] : formats::kCostNumbers) {
      if (key == name) costs.*member = value[0];
    }
    if (key == "memory_loss") layers.memory_loss = value[0];
    if (key == "ranks_per_node" || key == "layers") {
      PIPELOOM_ASSIGN_OR_RETURN(
          (key == "layers" ? layers.num_layers : costs.ranks_per_node),
          WholeNumber(value[0], key, kMaxLayers));
    }
  }
  return layers;
}

// In the oldest version that has all its keys.
std::string SerializeStated(const StatedCosts& stated) {
  Json json = stated.texts;
  bool is_old = stated.texts.empty();
  for (const auto& [key, cost] : stated.numbers) {
    json[key] = cost.uniform() ? Json(cost[0]) : Json(cost.values());
    if (key == "layers" || key == "ranks_per_node")
      json[key] = static_cast<int>(cost[0]);
    is_old &= key == "comm" || key == "layers" || key == "memory_checkpoint" ||
              std::ranges::any_of(kCostFields, [&](const auto& field) {
                return field.version == 1 && key == field.key;
              });
  }
  if (!is_old || json.contains("layers"))
    json["version"] = is_old ? 1 : kCostsVersion;
  return DumpJson(json);
}

}  // namespace

bool formats::IsTextKey(const std::string& key) {
  return key == "units" || key == "kinds";
}

StatedCosts formats::State(const Costs& costs) {
  StatedCosts stated;
  for (const CostField& field : kCostFields) {
    if (field.version == 1 || !(costs.*field.member).is_zero())
      stated.numbers.emplace(field.key, costs.*field.member);
  }
  for (const auto& [key, member] : kCostNumbers) {
    if (member == &Costs::comm || costs.*member != 0)
      stated.numbers.emplace(key, costs.*member);
  }
  if (costs.ranks_per_node != 0)
    stated.numbers.emplace("ranks_per_node", costs.ranks_per_node);
  if (costs.has_units) stated.texts["units"] = kUnits;
  return stated;
}

StatedCosts formats::State(const LayerCosts& layers) {
  StatedCosts stated = State(layers.costs);
  stated.numbers.emplace("layers", layers.num_layers);
  if (layers.knows_checkpoints())
    stated.numbers.emplace("memory_checkpoint", layers.memory_checkpoint);
  if (!layers.memory_shared.is_zero())
    stated.numbers.emplace("memory_shared", layers.memory_shared);
  if (layers.memory_loss != 0)
    stated.numbers.emplace("memory_loss", layers.memory_loss);
  if (!layers.kinds.empty()) stated.texts["kinds"] = layers.kinds;
  return stated;
}

absl::StatusOr<Costs> formats::SettleCosts(const StatedCosts& stated) {
  PIPELOOM_ASSIGN_OR_RETURN(LayerCosts taken, TakeStated(stated, false));
  const int stages = std::max(taken.num_layers, 1);
  const char* first_list = nullptr;
  for (const auto& [key, member, measure, version] : kCostFields) {
    const PerStage& cost = taken.costs.*member;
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
  return SerializeStated(formats::State(costs));
}

std::string SerializeLayerCosts(const LayerCosts& layers) {
  return SerializeStated(formats::State(layers));
}

}  // namespace pipeloom
