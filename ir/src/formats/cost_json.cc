#include "ir/src/formats/cost_json.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/text.h"

namespace pipeloom::formats {

using Json = nlohmann::json;

absl::Status CheckVersion(const Json& file, int version) {
  if (!file.contains("version")) return absl::OkStatus();
  PIPELOOM_ASSIGN_OR_RETURN(const double stated,
                            JsonNumber(file["version"], "\"version\""));
  if (stated == version) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the file has format version %g, and this pipeloom reads version %d%s",
      stated, version, stated > version ? "; install a newer one" : ""));
}

absl::StatusOr<PerStage> ParsePerStage(const Json& value, const char* key,
                                       const char* item) {
  if (!value.is_array()) {
    PIPELOOM_ASSIGN_OR_RETURN(const double number,
                              JsonNumber(value, Quoted(key)));
    return PerStage(number);
  }
  if (value.empty())
    return absl::InvalidArgumentError(Quoted(key) + " is an empty list");
  std::vector<double> values;
  for (const Json& entry : value) {
    const std::string what =
        absl::StrCat(Quoted(key), " of ", item, " ", values.size());
    PIPELOOM_ASSIGN_OR_RETURN(values.emplace_back(), JsonNumber(entry, what));
  }
  return PerStage(std::move(values));
}

std::string ToJson(const PerStage& cost) {
  const std::string values = absl::StrJoin(
      cost.values(), ", ",
      [](std::string* out, double value) { *out += Json(value).dump(); });
  return cost.uniform() ? values : "[" + values + "]";
}

}  // namespace pipeloom::formats
