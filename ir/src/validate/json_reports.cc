#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "ir/src/formats/figures_json.h"
#include "ir/src/validate/reports.h"

namespace pipeloom::validation {
namespace {

using Json = nlohmann::ordered_json;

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

Json ToJson(const std::optional<Figures>& figures) {
  if (!figures) {
    return {{"step", nullptr},
            {"span", nullptr},
            {"bubble", nullptr},
            {"peak_memory", nullptr}};
  }
  return FiguresToJson(*figures);
}

Json ToJson(const Comparison& comparison) {
  Json json = {{"name", comparison.baseline}, {"new", comparison.is_new}};
  json.update(ToJson(comparison.figures));
  json["changes"] = comparison.changes;
  json["edits"] = Json::array();
  for (const auto& [text, cost] : comparison.edits) {
    json["edits"].push_back({{"edit", text},
                             {"cost", cost.step},
                             {"cost_by_itself", cost.step_by_itself},
                             {"memory_cost", cost.memory}});
  }
  return json;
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
    json.update(ToJson(result.figures));
    if (result.comparison) json["baseline"] = ToJson(*result.comparison);
    if (result.safe_under) json["safe_under"] = ToString(*result.safe_under);
    for (const LocatedDiagnostic& finding : result.findings)
      json["diagnostics"].push_back(ToJson(finding));
    list.push_back(std::move(json));
  }
  return Dump({{"results", std::move(list)}});
}

}  // namespace pipeloom::validation
