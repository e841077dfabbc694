#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "ir/src/validate/reports.h"

namespace pipeloom::validation {
namespace {

using Json = nlohmann::ordered_json;

std::string Dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Every key is always there, and null where it is not known.
Json WithLocation(Json object, const Location& location) {
  const auto known = [](bool is_known, Json value) {
    return is_known ? std::move(value) : Json();
  };
  object["rank"] = known(location.ref.rank != kNone, location.ref.rank);
  object["index"] = known(location.ref.index != kNone, location.ref.index);
  object["action"] = known(!location.action.empty(), location.action);
  object["line"] = known(location.line > 0, location.line);
  object["column"] = known(location.line > 0, location.column);
  return object;
}

Json ToJson(const LocatedDiagnostic& finding) {
  const Diagnostic& diagnostic = finding.diagnostic;
  Json json = WithLocation({{"code", ToString(diagnostic.code)},
                            {"severity", ToString(diagnostic.severity)},
                            {"message", diagnostic.message}},
                           finding.location);
  json["remedy"] = diagnostic.remedy;
  json["notes"] = Json::array();
  for (int i = 0; i < finding.notes.size(); ++i) {
    json["notes"].push_back(WithLocation(
        {{"message", diagnostic.notes[i].message}}, finding.notes[i]));
  }
  for (const Location& step : finding.cycle)
    json["cycle"].push_back(WithLocation(Json::object(), step));
  return json;
}

std::string ToUri(const std::string& path) {
  std::string uri = path.starts_with('/') ? "file://" : "";
  for (const unsigned char c : path) {
    if (absl::ascii_isalnum(c) || c == '/' || c == '.' || c == '-' ||
        c == '_') {
      uri += static_cast<char>(c);
    } else {
      absl::StrAppendFormat(&uri, "%%%02X", c);
    }
  }
  return uri;
}

Json SarifLocation(const Validation& result, const Location& location) {
  Json json;
  if (!result.is_file) {
    json["logicalLocations"][0]["name"] = PlaceName(result, location);
    return json;
  }
  Json& physical = json["physicalLocation"];
  physical["artifactLocation"]["uri"] = ToUri(result.source);
  if (location.line > 0) {
    physical["region"] = {{"startLine", location.line},
                          {"startColumn", location.column},
                          {"endColumn", location.column + location.width}};
  }
  return json;
}

// SARIF reads braces as placeholders and square brackets as links.
Json SarifMessage(const std::string& message) {
  std::string text;
  for (char c : message) {
    if (c == '{' || c == '}') text += c;
    if (c == '[' || c == ']') text += '\\';
    text += c;
  }
  return {{"text", text}};
}

}  // namespace

std::string JsonReport(absl::Span<const Validation> results) {
  Json list = Json::array();
  for (const Validation& result : results) {
    Json json = {{"source", result.source},
                 {"valid", result.valid()},
                 {"checked", result.verdict != Verdict::kUnchecked},
                 {"queues", ToString(result.queues)},
                 {"safe_under", nullptr},
                 {"ranks", result.ranks},
                 {"stages", result.stages},
                 {"microbatches", result.microbatches},
                 {"actions", result.actions},
                 {"has_messages", result.has_messages},
                 {"forward_only", result.forward_only},
                 {"diagnostics", Json::array()},
                 {"omitted", result.omitted}};
    if (result.safe_under) json["safe_under"] = ToString(*result.safe_under);
    for (const LocatedDiagnostic& finding : result.findings)
      json["diagnostics"].push_back(ToJson(finding));
    list.push_back(std::move(json));
  }
  return Dump({{"results", std::move(list)}});
}

std::string SarifReport(absl::Span<const Validation> results) {
  Json list = Json::array();
  std::set<std::string> codes;
  for (const Validation& result : results) {
    for (const LocatedDiagnostic& finding : result.findings) {
      const Diagnostic& diagnostic = finding.diagnostic;
      codes.insert(ToString(diagnostic.code));
      Json json = {{"ruleId", ToString(diagnostic.code)},
                   {"level", ToString(diagnostic.severity)},
                   {"message", SarifMessage(FullMessage(diagnostic))}};
      json["locations"][0] = SarifLocation(result, finding.location);
      for (int i = 0; i < finding.notes.size(); ++i) {
        if (finding.notes[i].ref.rank == kNone) continue;
        Json related = SarifLocation(result, finding.notes[i]);
        related["id"] = i;
        related["message"] = SarifMessage(diagnostic.notes[i].message);
        json["relatedLocations"].push_back(std::move(related));
      }
      list.push_back(std::move(json));
    }
  }
  Json run;
  Json& driver = run["tool"]["driver"];
  driver = {{"name", "pipeloom"},
            {"version", PIPELOOM_VERSION},
            {"rules", Json::array()}};
  for (const std::string& code : codes) {
    driver["rules"].push_back(
        {{"id", code},
         {"shortDescription", SarifMessage("Pipeline schedule: " + code)}});
  }
  run["columnKind"] = "unicodeCodePoints";
  run["results"] = std::move(list);
  Json log = {{"$schema", "https://json.schemastore.org/sarif-2.1.0.json"},
              {"version", "2.1.0"}};
  log["runs"][0] = std::move(run);
  return Dump(log);
}

}  // namespace pipeloom::validation
