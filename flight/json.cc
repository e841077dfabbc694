// All the JSON about flight records: the identity, the dump and the diagnosis.

#include "flight/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "flight/diagnose.h"
#include "flight/layout.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

// As text, since many readers of JSON round large numbers.
std::string Hex(uint64_t value) { return absl::StrFormat("%016x", value); }

Json Microseconds(FlightTime time) {
  return time == 0 ? Json() : Json(time / 1000);
}

Json ToJson(const FlightIdentity& identity) {
  return {{"global_rank", identity.global_rank},
          {"pipeline", identity.pipeline},
          {"rank", identity.rank},
          {"members", identity.members},
          {"replicas", identity.replicas},
          {"shards", identity.shards},
          {"host", identity.host},
          {"pid", identity.pid},
          {"attempt", identity.attempt},
          {"plan_name", identity.plan_name},
          {"plan_digest", Hex(identity.plan_digest)},
          {"transport", identity.transport},
          {"device", identity.device},
          {"release", identity.release}};
}

Json ToJson(const FlightEntry& entry) {
  constexpr const char* kKinds[] = {"step-begin", "step-end",   "compute",
                                    "message",    "collective", "wait"};
  Json json = {{"kind", kKinds[static_cast<int>(entry.kind)]},
               {"call", entry.call},
               {"step", entry.step},
               {"training", entry.training},
               {"start", Microseconds(entry.start)},
               {"end", Microseconds(entry.end)}};
  if (entry.enqueued) json["done"] = Microseconds(entry.done);
  if (entry.kind < FlightKind::kCompute) return json;
  if (entry.collective) {
    json["collective"] = ToString(*entry.collective);
  } else {
    json["action"] = ToString(entry.action);
    json["stage"] = entry.action.stage;
    json["microbatch"] = entry.action.microbatch;
  }
  if (entry.kind != FlightKind::kCompute) json["queue"] = entry.queue;
  if (entry.peer != kNone) json["peer"] = entry.peer;
  if (entry.payload.tensors > 0) {
    json["tensors"] = entry.payload.tensors;
    json["bytes"] = entry.payload.bytes;
    json["first_tensor"] = entry.payload.first;
  }
  return json;
}

Json ToJson(const FlightRecord& record) {
  Json json = ToJson(record.identity);
  json.update(
      {{"run_id", Hex(record.run_id)},
       {"created", Microseconds(record.created)},
       {"ready", Microseconds(record.ready)},
       {"heartbeat", Microseconds(record.heartbeat)},
       {"pause_start", Microseconds(record.pause_start)},
       {"pause_end", Microseconds(record.pause_end)},
       {"failed", Microseconds(record.failed)},
       {"failure", record.failure.ok()
                       ? Json()
                       : Json(record.failure.ToString(
                             absl::StatusToStringMode::kWithNoExtraData))},
       {"signalled", Microseconds(record.signalled)},
       {"signal", record.signal == 0 ? Json() : Json(record.signal)},
       {"closed", Microseconds(record.closed)},
       {"open", record.open_at != 0},
       {"cut_off", record.cut_off},
       {"dropped", record.dropped},
       {"entries", Json::array()}});
  for (const FlightEntry& entry : record.entries) {
    json["entries"].push_back(ToJson(entry));
  }
  return json;
}

}  // namespace

std::string FlightRecordsToJson(const std::vector<FlightRecord>& records) {
  // A record at a time, since a job's records can hold millions of entries.
  std::string text =
      absl::StrCat("{\"version\": ", flight::kVersion, ", \"records\": [");
  for (const FlightRecord& record : records) {
    absl::StrAppend(&text, &record == &records.front() ? "\n" : ",\n",
                    Dump(ToJson(record), -1));
  }
  return text + "\n]}\n";
}

std::string DiagnosisToJson(const Diagnosis& diagnosis) {
  Json findings = Json::array();
  for (const Finding& finding : diagnosis.findings) {
    findings.push_back({{"kind", ToString(finding.kind)},
                        {"culprits", finding.culprits},
                        {"candidates", finding.candidates},
                        {"explanation", finding.explanation}});
    if (!finding.action) continue;
    findings.back().update({{"action", ToString(*finding.action)},
                            {"stage", finding.action->stage},
                            {"microbatch", finding.action->microbatch},
                            {"step", finding.step}});
  }
  Json ranks = Json::array();
  for (const RankSummary& rank : diagnosis.ranks) {
    ranks.push_back({{"rank", rank.global_rank},
                     {"pipeline", rank.pipeline},
                     {"host", rank.host},
                     {"pid", rank.pid},
                     {"waits_for", rank.waits_for},
                     {"state", rank.state}});
  }
  return Dump({{"healthy", diagnosis.healthy()},
               {"other_faults", diagnosis.other_faults},
               {"culprits", diagnosis.culprits()},
               {"candidates", diagnosis.candidates()},
               {"explanation", diagnosis.explanation()},
               {"attempt", diagnosis.attempt},
               {"findings", findings},
               {"ranks", ranks},
               {"notes", diagnosis.notes}},
              2) +
         "\n";
}

namespace flight {

std::string SerializeIdentity(const FlightIdentity& identity,
                              const std::vector<std::string>& dtypes) {
  Json json = ToJson(identity);
  json["dtypes"] = dtypes;
  return Dump(json, -1);
}

absl::Status ParseIdentity(std::string_view text, FlightIdentity& identity,
                           std::vector<std::string>& dtypes) {
  PIPELOOM_ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  std::string digest;
  try {
    json.at("global_rank").get_to(identity.global_rank);
    json.at("pipeline").get_to(identity.pipeline);
    json.at("rank").get_to(identity.rank);
    json.at("members").get_to(identity.members);
    json.at("replicas").get_to(identity.replicas);
    json.at("shards").get_to(identity.shards);
    json.at("host").get_to(identity.host);
    json.at("pid").get_to(identity.pid);
    json.at("attempt").get_to(identity.attempt);
    json.at("plan_name").get_to(identity.plan_name);
    json.at("plan_digest").get_to(digest);
    json.at("transport").get_to(identity.transport);
    json.at("device").get_to(identity.device);
    json.at("release").get_to(identity.release);
    json.at("dtypes").get_to(dtypes);
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError(error.what());
  }
  if (!absl::SimpleHexAtoi(digest, &identity.plan_digest) ||
      identity.rank < 0 || identity.rank >= std::ssize(identity.members) ||
      identity.members[identity.rank] != identity.global_rank) {
    return absl::InvalidArgumentError("its digest or its ranks make no sense");
  }
  return absl::OkStatus();
}

}  // namespace flight
}  // namespace pipeloom
