#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "flight/scene.h"

namespace pipeloom::flight {
namespace {

std::optional<Finding> DifferentPlans(const Scene& scene) {
  std::map<uint64_t, std::vector<int>> by_digest;
  for (const auto& [rank, view] : scene.ranks) {
    if (view.record == nullptr) continue;
    by_digest[view.record->identity.plan_digest].push_back(rank);
  }
  if (by_digest.size() < 2) return std::nullopt;
  Finding finding = {.kind = FindingKind::kMismatch,
                     .explanation = "the ranks run different Plans"};
  size_t most = 0;
  for (const auto& [digest, ranks] : by_digest) {
    most = std::max(most, ranks.size());
    absl::StrAppendFormat(&finding.explanation, "; %s: %s (Plan %016x)",
                          RankList(ranks),
                          scene.record(ranks[0]).identity.plan_name, digest);
  }
  // The odd ones out are to blame, if there is a majority to be out of.
  const bool tie = std::ranges::count_if(by_digest, [&](const auto& group) {
                     return group.second.size() == most;
                   }) > 1;
  std::vector<int>& blamed = tie ? finding.candidates : finding.culprits;
  for (const auto& [digest, ranks] : by_digest) {
    if (!tie && ranks.size() == most) continue;
    blamed.insert(blamed.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(blamed);
  return finding;
}

std::string Describe(const FlightPayload& payload) {
  if (payload.tensors == 0) return "nothing";
  return absl::StrCat(payload.first,
                      payload.tensors > 1
                          ? absl::StrCat(" and ", payload.tensors - 1, " more")
                          : "",
                      " (", payload.bytes, " bytes)");
}

// Compares what the ranks recorded of each call, message and all-reduce.
std::optional<Finding> DifferentEntries(const Scene& scene) {
  struct Seen {
    int rank;
    const FlightEntry* entry;
  };
  // The kind, the call, the group's first rank, and which transfer it is.
  using Key = std::tuple<FlightKind, int64_t, int, Message>;
  std::map<Key, Seen> seen;
  std::optional<std::pair<Seen, Seen>> earliest;
  for (const auto& [rank, view] : scene.ranks) {
    if (view.record == nullptr) continue;
    const FlightIdentity& identity = view.record->identity;
    for (const FlightEntry& entry : view.record->entries) {
      int group = identity.members[0];
      Message which;
      if (entry.kind == FlightKind::kMessage) {
        which = entry.action.message();
      } else if (entry.kind == FlightKind::kCollective && entry.collective) {
        group = rank;
        for (int other : Partners(identity, entry)) {
          group = std::min(group, other);
        }
        which = {static_cast<int>(entry.collective->kind),
                 entry.collective->subject};
      } else if (entry.kind != FlightKind::kStepBegin) {
        continue;
      }
      const Seen mine = {rank, &entry};
      const Seen& other =
          seen.try_emplace({entry.kind, entry.call, group, which}, mine)
              .first->second;
      if (other.entry->training == entry.training &&
          other.entry->payload.hash == entry.payload.hash) {
        continue;
      }
      if (!earliest || entry.start < earliest->second.entry->start) {
        earliest = {other, mine};
      }
    }
  }
  if (!earliest) return std::nullopt;
  const auto [a, b] = *earliest;
  Finding finding = {.kind = FindingKind::kMismatch,
                     .culprits = {a.rank, b.rank},
                     .step = a.entry->step};
  if (a.entry->training != b.entry->training) {
    finding.explanation = absl::StrFormat(
        "at step %d, rank %d called Step while rank %d called Evaluate",
        a.entry->step, (a.entry->training ? a : b).rank,
        (a.entry->training ? b : a).rank);
    return finding;
  }
  if (!a.entry->collective) finding.action = a.entry->action;
  finding.explanation = absl::StrFormat(
      "size or type mismatch: rank %d has %s for %s, but rank %d has %s",
      a.rank, Describe(a.entry->payload), Place(*a.entry), b.rank,
      Describe(b.entry->payload));
  return finding;
}

}  // namespace

std::optional<Finding> FindMismatch(const Scene& scene) {
  std::optional<Finding> plans = DifferentPlans(scene);
  return plans ? plans : DifferentEntries(scene);
}

}  // namespace pipeloom::flight
