// Strict JSON, for every reader of a JSON file.

#ifndef PIPELOOM_SUPPORT_JSON_H_
#define PIPELOOM_SUPPORT_JSON_H_

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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
// With `in_any_case`, "a_b" and "aB" are one key, as they are to protobuf.
std::optional<JsonFault> FindJsonFault(std::string_view text,
                                       bool in_any_case = false);

absl::Status CheckIsObject(const nlohmann::json& value);
// For a key that is not `known`, the error suggests the nearest one that is.
absl::Status CheckKey(std::string_view key,
                      const std::vector<std::string_view>& known);
absl::Status CheckKeys(const nlohmann::json& object,
                       const std::vector<std::string_view>& known);

// Refuses a file that states a "version" other than 1 to `version`.
absl::Status CheckVersion(const nlohmann::json& file, int version);

// A finite number, bare or in quotes. `what` names it in the error.
absl::StatusOr<double> JsonNumber(const nlohmann::json& value,
                                  std::string_view what);

// From 0 to `most`.
absl::StatusOr<int> WholeNumber(double value, std::string_view what, int most);

// Indented, with a line end. Stray bytes become U+FFFD.
std::string DumpJson(const nlohmann::json& value);

// `text` as a JSON string, quotes included. Stray bytes become U+FFFD.
std::string JsonString(std::string_view text);

}  // namespace pipeloom

#endif  // PIPELOOM_SUPPORT_JSON_H_
