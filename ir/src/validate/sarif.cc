// SARIF 2.1.0, with all that GitHub's code scanning requires of it.

#include <algorithm>
#include <filesystem>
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

// What a code means, and what to do about it.
std::pair<const char*, const char*> Explain(DiagnosticCode code) {
  using enum DiagnosticCode;
  switch (code) {
    case kUnreadable:
      return {"The file cannot be read, or the name cannot be generated.",
              "Check the path, or see pipeloom list for the names."};
    case kSyntax:
      return {"The text is no schedule, or a cell is no action.",
              "An action is a stage, a kind and a microbatch, such as 0F3."};
    case kVersion:
      return {"A newer release has written the file.",
              "Install a newer pipeloom."};
    case kLimit:
      return {"The schedule is past a limit on its size.",
              "Look for a mistyped number."};
    case kPlacement:
      return {"The stages do not fit the ranks.",
              "Keep each stage on one rank, and give every rank a stage."};
    case kMissingAction:
      return {"Some work is never done.",
              "Give each stage and microbatch an F, and a B or an I and a W."};
    case kDuplicateAction:
      return {"Some work is done twice.", "Remove one of the two actions."};
    case kOrder:
      return {"An action stands before one that it needs.",
              "pipeloom print --repair mends the order."};
    case kUnmatchedMessage:
      return {"A message lacks one of its ends.",
              "pipeloom print --reorder places all messages anew."};
    case kMessageMismatch:
      return {"A send meets another message's receive.",
              "pipeloom print --repair mends the order."};
    case kDeadlock:
      return {"Ranks wait for each other, so the job would hang.",
              "pipeloom print --repair mends the order."};
    case kExpectation:
      return {"The schedule has another size than was expected.",
              "Make it for the job's size, or correct --expect."};
    case kCosts:
      return {"The costs do not fit the schedule.",
              "Give one number, or one for each stage."};
    case kMemory:
      return {"A rank holds more than the budget.",
              "pipeloom tune --max-memory finds a schedule that fits."};
    case kBubble:
      return {"The ranks idle for more than the budget.",
              "pipeloom explain says where the time goes."};
    case kRuntime:
      return {
          "PyTorch would reject the schedule, or train wrongly on it.",
          "pipeloom print --runtime pytorch writes the file that it needs."};
    case kForwardOnly:
      return {"The schedule has no backward.", "Use it for evaluation alone."};
    case kSlowdown:
      return {"The step is longer than at the baseline.",
              "pipeloom diff says what each edit costs."};
    case kMemoryGrowth:
      return {"The peak memory is higher than at the baseline.",
              "pipeloom diff says what each edit costs."};
    case kBaseline:
      return {"The file at the baseline is at fault, or of another size.",
              "Compare the figures with pipeloom simulate."};
    case kPlan:
      return {"A stored Plan is not safe to run.",
              "pipeloom lower writes it anew from its schedule."};
  }
  return {"", ""};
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

// A result needs a file and a region even if it has neither.
Json SarifLocation(const Validation& result, const Location& location) {
  Json json;
  Json& physical = json["physicalLocation"];
  physical["artifactLocation"]["uri"] = ToUri(
      result.file.empty()
          ? result.source
          : std::filesystem::path(result.file).lexically_normal().string());
  const int line = std::max(location.line, 1);
  const int column = std::max(location.column, 1);
  physical["region"] = {
      {"startLine", line},
      {"startColumn", column},
      {"endLine", line},
      {"endColumn", column + (location.line > 0 ? location.width : 1)}};
  if (location.line == 0)
    json["logicalLocations"][0]["name"] = PlaceName(result, location);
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

std::string SarifReport(absl::Span<const Validation> results) {
  Json list = Json::array();
  std::set<DiagnosticCode> codes;
  for (const Validation& result : results) {
    for (const LocatedDiagnostic& finding : result.findings) {
      const Diagnostic& diagnostic = finding.diagnostic;
      codes.insert(diagnostic.code);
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
  for (const DiagnosticCode code : codes) {
    const auto [meaning, help] = Explain(code);
    driver["rules"].push_back(
        {{"id", ToString(code)},
         {"shortDescription",
          SarifMessage("Pipeline schedule: " + ToString(code))},
         {"fullDescription", SarifMessage(meaning)},
         {"help", SarifMessage(help)}});
  }
  run["columnKind"] = "unicodeCodePoints";
  run["results"] = std::move(list);
  Json log = {{"$schema", "https://json.schemastore.org/sarif-2.1.0.json"},
              {"version", "2.1.0"}};
  log["runs"][0] = std::move(run);
  return Dump(log);
}

}  // namespace pipeloom::validation
