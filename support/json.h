// Strict JSON, for every reader of a JSON file.

#ifndef PIPELOOM_SUPPORT_JSON_H_
#define PIPELOOM_SUPPORT_JSON_H_

#include <cstddef>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pipeloom {

// Decodes `bytes` with DecodeText() and parses them. Returns InvalidArgument
// for bad syntax, with its line and column, for a key that an object has
// twice, and for nesting past 64 levels. Never throws.
absl::StatusOr<nlohmann::json> ParseJson(std::string_view bytes);

struct JsonFault {
  std::string message;
  std::optional<size_t> offset;
};

// What ParseJson() would refuse in decoded `text`, without building the value.
std::optional<JsonFault> FindJsonFault(std::string_view text);

// Returns InvalidArgument unless `object` is an object whose keys are all
// `known`. The message suggests the nearest known key.
absl::Status CheckKeys(const nlohmann::json& object,
                       std::initializer_list<std::string_view> known);

// A finite number, bare or in quotes. `what` names it in the error.
absl::StatusOr<double> JsonNumber(const nlohmann::json& value,
                                  std::string_view what);

// `text` as a JSON string, quotes included. Stray bytes become U+FFFD.
std::string JsonString(std::string_view text);

}  // namespace pipeloom

#endif  // PIPELOOM_SUPPORT_JSON_H_
