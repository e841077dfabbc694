#include "pipeloom/ir/costs_io.h"

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/json.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/text.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;

constexpr std::pair<const char*, PerStage Costs::*> kFields[] = {
    {"forward", &Costs::forward},
    {"backward_input", &Costs::backward_input},
    {"backward_weight", &Costs::backward_weight},
    {"memory_forward", &Costs::memory_forward},
    {"memory_input", &Costs::memory_input},
    {"memory_weight", &Costs::memory_weight}};

absl::StatusOr<PerStage> ToPerStage(const Json& value, const char* key) {
  if (!value.is_array()) {
    PIPELOOM_ASSIGN_OR_RETURN(const double number,
                              JsonNumber(value, Quoted(key)));
    return PerStage(number);
  }
  if (value.empty())
    return absl::InvalidArgumentError(Quoted(key) + " is an empty list");
  std::vector<double> values;
  for (const Json& item : value) {
    PIPELOOM_ASSIGN_OR_RETURN(
        const double number,
        JsonNumber(item,
                   absl::StrCat(Quoted(key), " of stage ", values.size())));
    values.push_back(number);
  }
  return PerStage(std::move(values));
}

absl::Status CheckVersion(const Json& json) {
  if (!json.is_object() || !json.contains("version")) return absl::OkStatus();
  PIPELOOM_ASSIGN_OR_RETURN(const double version,
                            JsonNumber(json["version"], "\"version\""));
  if (version == kVersion) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "these costs have format version %g, and this pipeloom reads version "
      "%d%s",
      version, kVersion, version > kVersion ? "; install a newer one" : ""));
}

std::string Number(double value) { return Json(value).dump(); }

}  // namespace

absl::StatusOr<Costs> ParseCosts(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json));
  PIPELOOM_RETURN_IF_ERROR(CheckKeys(
      json, {"forward", "backward_input", "backward_weight", "comm",
             "memory_forward", "memory_input", "memory_weight", "version"}));
  Costs costs;
  if (json.contains("comm")) {
    PIPELOOM_ASSIGN_OR_RETURN(costs.comm, JsonNumber(json["comm"], "\"comm\""));
  }
  const char* first_list = nullptr;
  size_t stages = 1;
  for (const auto& [key, field] : kFields) {
    if (!json.contains(key)) continue;
    PIPELOOM_ASSIGN_OR_RETURN(costs.*field, ToPerStage(json[key], key));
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
  return costs;
}

absl::StatusOr<Costs> ReadCosts(std::string_view path) {
  constexpr int64_t kMaxBytes = 64 << 20;
  PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxBytes));
  absl::StatusOr<Costs> costs = ParseCosts(bytes);
  if (costs.ok()) return costs;
  return absl::InvalidArgumentError(
      absl::StrCat(DisplayName(path), ": ", costs.status().message()));
}

std::string SerializeCosts(const Costs& costs) {
  std::string text = "{\n";
  for (const auto& [key, field] : kFields) {
    const PerStage& cost = costs.*field;
    const std::string values = absl::StrJoin(
        cost.values(), ", ",
        [](std::string* out, double value) { *out += Number(value); });
    absl::StrAppend(&text, "  \"", key,
                    "\": ", cost.uniform() ? values : "[" + values + "]",
                    ",\n");
  }
  return absl::StrCat(text, "  \"comm\": ", Number(costs.comm), "\n}\n");
}

}  // namespace pipeloom
