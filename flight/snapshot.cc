#include "flight/snapshot.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"

namespace pipeloom::flight {
namespace {

using What = Position::What;
using Entries = absl::Span<const FlightEntry>;

bool By(FlightTime time, FlightTime moment) {
  return time != 0 && time <= moment;
}

bool IsPost(const FlightEntry& entry) {
  return entry.kind == FlightKind::kMessage ||
         entry.kind == FlightKind::kCollective;
}

// The first unfinished entry of all queues, or of the compute stream.
std::optional<Position> StreamHead(Entries entries, bool comm,
                                   FlightTime moment) {
  FlightTime free_since = 0;
  for (const FlightEntry& entry : entries) {
    if (!entry.enqueued || IsPost(entry) != comm) continue;
    if (!By(entry.done, moment)) {
      const bool works = entry.kind == FlightKind::kCompute;
      return Position{works ? What::kWorking : What::kWaiting, &entry, true,
                      std::max(free_since, entry.start), entry.done};
    }
    free_since = std::max(free_since, entry.done);
  }
  return std::nullopt;
}

Position HostPosition(const FlightRecord& record, Entries past,
                      FlightTime moment) {
  const FlightTime next = past.size() < record.entries.size()
                              ? record.entries[past.size()].start
                              : 0;
  if (past.empty()) {
    if (record.dropped > 0) return {};
    return By(record.ready, moment)
               ? Position{What::kOutside, nullptr, false, record.ready, next}
               : Position{What::kStarting, nullptr, false, record.created,
                          record.ready};
  }
  const FlightEntry& last = past.back();
  if (last.kind == FlightKind::kStepEnd) {
    return {What::kOutside, &last, false, last.start, next};
  }
  if (last.kind == FlightKind::kStepBegin || By(last.end, moment)) {
    return {What::kBetween, &last, false, std::max(last.start, last.end), next};
  }
  return {last.kind == FlightKind::kWait ? What::kWaiting : What::kWorking,
          &last, false, last.start, last.end};
}

// Any call to a device may wait for the work before it. So a rank that is at
// work behind a pending transfer is first taken to wait for that transfer, and
// `at_work` gets its other reading.
Position Locate(const FlightRecord& record, FlightTime moment,
                std::optional<Position>& at_work) {
  Entries past = record.entries;
  while (!past.empty() && past.back().start > moment) past.remove_suffix(1);
  // A host runs ahead of its device, so the device's position comes first.
  Position position = StreamHead(past, /*comm=*/false, moment)
                          .value_or(HostPosition(record, past, moment));
  const bool works =
      position.what == What::kWorking || position.what == What::kBetween;
  if (position.what != What::kWaiting && !works) return position;
  // Whatever its queue, the first unfinished transfer is surely running, and
  // waits for nothing later in the ranks' one order. Another queue's first may
  // not have been launched.
  std::optional<Position> head = StreamHead(past, /*comm=*/true, moment);
  // Posting may block too, until the partner has come.
  if (!head && position.what == What::kWorking && IsPost(*position.entry) &&
      record.identity.device != "cpu") {
    head = position;
    head->what = What::kWaiting;
  }
  if (!head || (works && head->entry > position.entry)) return position;
  if (works) at_work = position;
  head->since = std::max(head->since, position.since);
  return *head;
}

// When `partner` had done its part of `transfer`, if it had by `moment`.
std::optional<FlightTime> Posted(const RankView& partner,
                                 const FlightEntry& transfer,
                                 FlightTime moment) {
  const Position& position = partner.position;
  if (position.what == What::kUnknown) return std::nullopt;
  for (const FlightEntry& entry : partner.record->entries) {
    if (!IsPost(entry) || !SameTransfer(entry, transfer)) continue;
    if (!entry.enqueued) {
      return By(entry.end, moment) ? std::optional(entry.end) : std::nullopt;
    }
    if (By(entry.done, moment)) return entry.done;
    // Enqueued is not yet running.
    return position.what == What::kWaiting && position.entry == &entry
               ? std::optional(position.since)
               : std::nullopt;
  }
  // The entry may have been overwritten, or the rank may have had no part.
  const FlightEntry* at = position.entry;
  const bool is_past =
      at != nullptr &&
      (at->call > transfer.call ||
       (at->call == transfer.call && position.what == What::kOutside));
  return is_past ? std::optional<FlightTime>(0) : std::nullopt;
}

}  // namespace

std::vector<int> Partners(const FlightIdentity& identity,
                          const FlightEntry& entry) {
  if (!entry.collective) {
    if (entry.peer == kNone) return {};
    return {identity.members[entry.peer]};
  }
  const Collective& collective = *entry.collective;
  std::vector<int> ranks;
  switch (collective.kind) {
    case CollectiveKind::kReplicaGradients:
    case CollectiveKind::kReplicaTiedGradients:
    case CollectiveKind::kReplicaLoss:
    case CollectiveKind::kReplicaMeeting:
      ranks = identity.replicas;
      break;
    case CollectiveKind::kGroupGradientNorm:
      if (static_cast<size_t>(collective.subject) < identity.shards.size()) {
        ranks = identity.shards[collective.subject];
      }
      break;
    case CollectiveKind::kCosts:
      return Partners(identity);
    case CollectiveKind::kTiedGradients:
    case CollectiveKind::kGradientNorm:
    case CollectiveKind::kLoss:
    case CollectiveKind::kMeeting:
      for (int rank : collective.ranks) ranks.push_back(identity.members[rank]);
      if (ranks.empty()) ranks = identity.members;
  }
  std::erase(ranks, identity.global_rank);
  return ranks;
}

std::vector<int> Partners(const FlightIdentity& identity) {
  std::vector<int> ranks = identity.members;
  ranks.insert(ranks.end(), identity.replicas.begin(), identity.replicas.end());
  for (const std::vector<int>& group : identity.shards) {
    ranks.insert(ranks.end(), group.begin(), group.end());
  }
  std::erase(ranks, identity.global_rank);
  return ranks;
}

bool SameTransfer(const FlightEntry& a, const FlightEntry& b) {
  if (a.call != b.call ||
      a.collective.has_value() != b.collective.has_value()) {
    return false;
  }
  return a.collective ? a.collective->kind == b.collective->kind &&
                            a.collective->subject == b.collective->subject
                      : a.action.message() == b.action.message();
}

FlightTime LastSeen(const FlightRecord& record) {
  FlightTime seen = std::max({record.heartbeat, record.ready, record.failed,
                              record.signalled, record.closed});
  if (record.entries.empty()) return seen;
  return std::max(
      {seen, record.entries.back().start, record.entries.back().end});
}

Snapshot TakeSnapshot(const std::vector<const FlightRecord*>& records,
                      FlightTime moment) {
  Snapshot snapshot;
  std::map<int, std::optional<Position>> at_work;
  for (const FlightRecord* record : records) {
    const int own = record->identity.global_rank;
    snapshot[own] = {record, Locate(*record, moment, at_work[own])};
    for (int rank : Partners(record->identity)) snapshot.try_emplace(rank);
  }
  std::map<int, FlightTime> all_posted;
  for (auto& [rank, view] : snapshot) {
    Position& position = view.position;
    if (position.what == What::kStarting) {
      for (int partner : Partners(view.record->identity)) {
        if (snapshot[partner].record != nullptr) continue;
        position.waits_for.push_back(partner);
      }
    }
    if (position.what != What::kWaiting) continue;
    FlightTime latest = position.since;
    for (int partner : Partners(view.record->identity, *position.entry)) {
      const auto posted = Posted(snapshot[partner], *position.entry, moment);
      if (!posted) position.waits_for.push_back(partner);
      latest = std::max(latest, posted.value_or(0));
    }
    if (position.waits_for.empty()) all_posted[rank] = latest;
  }
  for (const auto& [rank, time] : all_posted) {
    snapshot[rank].position.since = time;
  }
  // If its transfer in turn waits for it, a rank was at work after all. So was
  // a device whose transfer waits for nobody.
  for (What what : {What::kWorking, What::kBetween}) {
    std::vector<int> working;
    for (const auto& [rank, position] : at_work) {
      if (!position || position->what != what) continue;
      const std::vector<int>& awaited = snapshot[rank].position.waits_for;
      if ((position->on_device && awaited.empty()) ||
          Reach(snapshot, awaited).contains(rank)) {
        working.push_back(rank);
      }
    }
    for (int rank : working) snapshot[rank].position = *at_work[rank];
  }
  return snapshot;
}

std::set<int> Reach(const Snapshot& snapshot, std::vector<int> start) {
  std::set<int> reached(start.begin(), start.end());
  while (!start.empty()) {
    const int rank = start.back();
    start.pop_back();
    for (int next : snapshot.at(rank).position.waits_for) {
      if (reached.insert(next).second) start.push_back(next);
    }
  }
  return reached;
}

std::string Place(const FlightEntry& entry) {
  const Action& action = entry.action;
  const bool indexed = entry.kind >= FlightKind::kCompute &&
                       !entry.collective && action.microbatch != kNone;
  return absl::StrCat(
      Subject(entry), " (",
      indexed ? absl::StrCat("stage ", action.stage, ", microbatch ",
                             action.microbatch, ", ")
              : "",
      entry.queue != 0 ? absl::StrCat("queue ", entry.queue, ", ") : "",
      entry.training ? "step " : "evaluation before step ", entry.step, ")");
}

std::string Describe(const Position& position) {
  const FlightEntry* entry = position.entry;
  switch (position.what) {
    case What::kUnknown:
      return "at an unknown place";
    case What::kStarting:
      return "in start-up";
    case What::kOutside:
      if (entry == nullptr) return "outside Step, before its first step";
      return absl::StrCat("outside Step, after ",
                          entry->training ? "step " : "evaluating before step ",
                          entry->step);
    case What::kWorking:
      return absl::StrCat("in ", Place(*entry),
                          position.on_device ? " on its device" : "");
    case What::kBetween:
      return "just past " + Place(*entry);
    case What::kWaiting:
      return "waiting at " + Place(*entry);
  }
  return "";
}

std::string RankList(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  if (ranks.empty()) return "no rank";
  std::vector<std::string> parts;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] - 1 == ranks[last])
      ++last;
    if (last < first + 3) last = first;
    parts.push_back(first == last
                        ? absl::StrCat(ranks[first])
                        : absl::StrCat(ranks[first], "-", ranks[last]));
  }
  const std::string final_part = parts.back();
  parts.pop_back();
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                      absl::StrJoin(parts, ", "), parts.empty() ? "" : " and ",
                      final_part);
}

std::string Seconds(FlightTime duration) {
  const double seconds = static_cast<double>(duration) / 1e9;
  return absl::StrFormat("%.*f s", seconds < 1 ? 3 : 1, seconds);
}

}  // namespace pipeloom::flight
