#include "pipeloom/ir/layers_io.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "ir/src/formats/parse_file.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/strings.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr char kSplitFormat[] = "pipeloom.layers";
constexpr int kLayersVersion = 1;

absl::StatusOr<int> ParseCount(const Json& object, const std::string& key) {
  if (!object.contains(key)) {
    return absl::InvalidArgumentError(absl::StrCat(key, " is missing"));
  }
  PIPELOOM_ASSIGN_OR_RETURN(const double value, JsonNumber(object[key], key));
  return WholeNumber(value, key, kMaxLayers);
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

absl::StatusOr<LayerSplit> ParseLayerSplit(std::string_view bytes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(bytes));
  if (!json.contains("format") || json["format"] != kSplitFormat) {
    return absl::InvalidArgumentError(absl::StrCat(
        "this is not a file of layer ranges, which has \"format\": \"",
        kSplitFormat, "\"; `pipeloom tune --layers` writes one"));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckVersion(json, kLayersVersion));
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
  Json stages = Json::array();
  for (const auto& [begin, end, recompute] : split.stages)
    stages.push_back(
        {{"begin", begin}, {"end", end}, {"recompute", recompute}});
  return DumpJson({{"format", kSplitFormat},
                   {"version", kLayersVersion},
                   {"stages", stages}});
}

}  // namespace pipeloom
