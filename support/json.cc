#include "support/json.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

// Refuses what JSON's grammar allows: repeated keys, and nesting without end.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): RapidJSON's way.
struct Strictness
    : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Strictness> {
  bool StartObject() {
    keys.emplace_back();
    if (keys.size() > 64)
      broken = "the JSON is nested more than 64 levels deep";
    return broken.empty();
  }
  bool EndObject(size_t) {
    keys.pop_back();
    return true;
  }
  bool StartArray() { return StartObject(); }
  bool EndArray(size_t) { return EndObject(0); }
  bool Key(const char* key, size_t length, bool) {
    std::string name(key, length);
    if (in_any_case) {
      std::erase(name, '_');
      absl::AsciiStrToLower(&name);
    }
    if (!keys.back().insert(std::move(name)).second)
      broken = "the key " + Quoted({key, length}) + " appears twice";
    return broken.empty();
  }

  std::vector<std::set<std::string>> keys;
  std::string broken;
  bool in_any_case = false;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace

std::optional<JsonFault> FindJsonFault(std::string_view text,
                                       bool in_any_case) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos)
    return JsonFault{"the file is empty"};
  Strictness rules;
  rules.in_any_case = in_any_case;
  rapidjson::MemoryStream in(text.data(), text.size());
  const rapidjson::ParseResult result =
      rapidjson::Reader().Parse<rapidjson::kParseValidateEncodingFlag>(in,
                                                                       rules);
  if (!result.IsError()) return std::nullopt;
  if (rules.broken.empty())
    rules.broken = absl::StrCat("not valid JSON: ",
                                rapidjson::GetParseError_En(result.Code()));
  return JsonFault{rules.broken, result.Offset()};
}

absl::StatusOr<Json> ParseJson(std::string_view bytes) {
  const absl::StatusOr<std::string> decoded = DecodeText(std::string(bytes));
  if (!decoded.ok()) return decoded.status();
  const std::string& text = *decoded;
  const std::optional<JsonFault> fault = FindJsonFault(text);
  if (!fault) {
    Json json = Json::parse(std::string_view(text), nullptr, false);
    if (!json.is_discarded()) return json;
    return absl::InvalidArgumentError(
        "not valid JSON: a number is too large, or an escape is no character");
  }
  if (!fault->offset) return absl::InvalidArgumentError(fault->message);
  const TextPosition at = PositionOf(text, *fault->offset);
  return absl::InvalidArgumentError(absl::StrFormat(
      "line %d, column %d: %s", at.line, at.column, fault->message));
}

absl::Status CheckIsObject(const Json& value) {
  if (value.is_object()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "expected a JSON object, {...}, but found: ", value.type_name()));
}

absl::Status CheckKey(std::string_view key,
                      const std::vector<std::string_view>& known) {
  if (std::ranges::find(known, key) != known.end()) return absl::OkStatus();
  std::string hint;
  for (std::string_view name : known)
    absl::StrAppendFormat(&hint, "%s%s", hint.empty() ? "the keys are " : ", ",
                          name);
  if (const std::optional<std::string_view> meant = Nearest(key, known))
    hint = "did you mean " + Quoted(*meant) + "?";
  return absl::InvalidArgumentError(
      absl::StrCat("unknown key ", Quoted(key), "; ", hint));
}

absl::Status CheckKeys(const Json& object,
                       const std::vector<std::string_view>& known) {
  absl::Status status = CheckIsObject(object);
  for (auto item = object.begin(); status.ok() && item != object.end(); ++item)
    status = CheckKey(item.key(), known);
  return status;
}

absl::Status CheckVersion(const Json& file, int version) {
  if (!file.contains("version")) return absl::OkStatus();
  const absl::StatusOr<double> stated =
      JsonNumber(file["version"], "\"version\"");
  if (!stated.ok() ||
      (*stated >= 1 && *stated <= version && *stated == std::floor(*stated)))
    return stated.status();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the file has format version %g, and this pipeloom reads version %d%s",
      *stated, version, *stated > version ? "; install a newer one" : ""));
}

absl::StatusOr<int> WholeNumber(double value, std::string_view what, int most) {
  if (value >= 0 && value <= most && value == std::floor(value))
    return static_cast<int>(value);
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is %g, not a whole number from 0 to %d", what, value, most));
}

std::string DumpJson(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<double> JsonNumber(const Json& value, std::string_view what) {
  if (value.is_number()) return value.get<double>();
  std::string found = value.type_name();
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    if (double number = 0; absl::SimpleAtod(text, &number) &&
                           std::isfinite(number) &&
                           text.find_first_of("xX") == std::string::npos) {
      return number;
    }
    found = Quoted(text);
    if (text.find(',') != std::string::npos)
      found += "; write a decimal point, and no comma";
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s must be a number, but is %s", what, found));
}

std::string JsonString(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace pipeloom
