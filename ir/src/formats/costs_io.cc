#include "pipeloom/ir/costs_io.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/cost_json.h"
#include "ir/src/formats/parse_file.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr int kCostsVersion = 1;

// Memory must never fall below where it was before a stage's F. It may end
// higher, but only if the file says so, and not through a forgotten key.
absl::Status CheckMemory(const Json& json, const Costs& costs, int stage) {
  // Forgives values that were rounded to six digits.
  constexpr double kRounding = 1e-5;
  const double forward = costs.memory_forward[stage];
  const double input = costs.memory_input[stage];
  const double weight = costs.memory_weight[stage];
  const double slack =
      kRounding * (std::abs(forward) + std::abs(input) + std::abs(weight));
  const double left = forward + input + weight;
  const bool has_input = json.contains("memory_input");
  const bool has_weight = json.contains("memory_weight");
  const bool overdrawn = std::min({forward, forward + input, left}) < -slack;
  const bool forgotten =
      forward != 1 && !(has_input && has_weight) && left > slack;
  if (!overdrawn && !forgotten) return absl::OkStatus();
  const bool uniform = costs.memory_forward.uniform() &&
                       costs.memory_input.uniform() &&
                       costs.memory_weight.uniform();
  const std::string remedy =
      forward < 0 ? R"(make "memory_forward" 0 or more)"
      : overdrawn && left >= -slack
          ? absl::StrFormat(R"(make "memory_input" %.10g or more)", 0 - forward)
          : absl::StrFormat(
                R"(give "memory_input" and "memory_weight" values that sum to %.10g)",
                0 - forward);
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s frees %s memory than it takes: \"memory_forward\" is %.10g, "
      "\"memory_input\" %.10g%s and \"memory_weight\" %.10g%s; %s",
      uniform ? "every stage" : absl::StrCat("stage ", stage),
      overdrawn ? "more" : "less", forward, input,
      has_input ? "" : " (the default)", weight,
      has_weight ? "" : " (the default)", remedy));
}

absl::Status SettleMemory(const Json& json, int stages, Costs& costs) {
  // Forwards that keep nothing leave nothing to free.
  if (!json.contains("memory_input") && !json.contains("memory_weight") &&
      std::ranges::all_of(costs.memory_forward.values(),
                          [](double value) { return value == 0; })) {
    costs.memory_input = costs.memory_weight = 0.0;
  }
  for (int stage = 0; stage < stages; ++stage)
    PIPELOOM_RETURN_IF_ERROR(CheckMemory(json, costs, stage));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Costs> ParseCosts(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(formats::CheckVersion(json, kCostsVersion));
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(
      json, {"forward", "backward_input", "backward_weight", "comm",
             "memory_forward", "memory_input", "memory_weight", "version"}));
  Costs costs;
  if (json.contains("comm")) {
    PIPELOOM_ASSIGN_OR_RETURN(costs.comm, JsonNumber(json["comm"], "\"comm\""));
  }
  const char* first_list = nullptr;
  size_t stages = 1;
  for (const auto& [key, field] : formats::kCostFields) {
    if (!json.contains(key)) continue;
    PIPELOOM_ASSIGN_OR_RETURN(costs.*field,
                              formats::ParsePerStage(json[key], key, "stage"));
    if ((costs.*field).uniform()) continue;
    const size_t length = (costs.*field).values().size();
    if (first_list != nullptr && length != stages) {
      return absl::InvalidArgumentError(
          absl::StrFormat("\"%s\" lists %d stages, but \"%s\" lists %d",
                          first_list, stages, key, length));
    }
    first_list = key;
    stages = length;
  }
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, static_cast<int>(stages)));
  PIPELOOM_RETURN_IF_ERROR(SettleMemory(json, static_cast<int>(stages), costs));
  return costs;
}

absl::StatusOr<Costs> ReadCosts(std::string_view path) {
  constexpr int64_t kMaxBytes = 64 << 20;
  return ParseFile(path, ParseCosts, kMaxBytes);
}

std::string SerializeCosts(const Costs& costs) {
  std::string text = "{\n";
  for (const auto& [key, field] : formats::kCostFields) {
    absl::StrAppend(&text, "  \"", key, "\": ", formats::ToJson(costs.*field),
                    ",\n");
  }
  return absl::StrCat(text, "  \"comm\": ", formats::ToJson(costs.comm),
                      "\n}\n");
}

}  // namespace pipeloom
