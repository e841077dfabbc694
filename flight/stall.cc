#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "flight/scene.h"

namespace pipeloom::flight {
namespace {

using What = Position::What;

FlightTime Age(const Scene& scene, int rank) {
  return scene.moment - scene.position(rank).since;
}

// Whether the rank has stayed put for much longer than it ever did before at
// such a place.
bool IsUnusual(const Scene& scene, int rank) {
  const Position& position = scene.position(rank);
  if (position.what == What::kUnknown) return false;
  FlightTime longest = 0;
  FlightTime stream_free = 0;
  const std::vector<FlightEntry>& entries = scene.record(rank).entries;
  for (size_t i = 0; position.entry && &entries[i] != position.entry; ++i) {
    const FlightEntry& entry = entries[i];
    FlightTime took = entry.end - entry.start;
    if (position.what == What::kOutside || position.what == What::kBetween) {
      took = entries[i + 1].start - std::max(entry.start, entry.end);
    } else if (entry.enqueued && entry.kind != FlightKind::kMessage &&
               entry.kind != FlightKind::kCollective) {
      took = entry.done - std::max(entry.start, stream_free);
      stream_free = entry.done;
    }
    if (entry.kind == position.entry->kind &&
        entry.action.kind == position.entry->action.kind) {
      longest = std::max(longest, took);
    }
  }
  return (Age(scene, rank) - kNoticeable) / 3 > longest;
}

Finding Stuck(const Scene& scene, const std::vector<int>& ranks) {
  const int rank = ranks[0];
  const Position& position = scene.position(rank);
  const FlightRecord& record = scene.record(rank);
  std::string text =
      position.what == What::kBetween
          ? absl::StrCat("rank ", rank, " got past ", Place(*position.entry),
                         " and no further")
          : absl::StrCat("rank ", rank, position.on_device ? "'s device" : "",
                         " entered ", Place(*position.entry),
                         " and never left it");
  absl::StrAppend(&text, " in ", Seconds(LastSeen(record) - position.since));
  if (ranks.size() > 1) {
    absl::StrAppend(
        &text, "; also stuck: ", RankList({ranks.begin() + 1, ranks.end()}));
  }
  return scene.Blame(FindingKind::kStuck, ranks, text);
}

Finding Slow(const Scene& scene, int rank) {
  const Position& position = scene.position(rank);
  return scene.Blame(
      FindingKind::kSlow, {rank},
      position.until != 0 && Age(scene, rank) > kNoticeable
          ? absl::StrFormat("rank %d is slow: it spent %s %s, and then went on",
                            rank, Seconds(position.until - position.since),
                            Describe(position))
          : absl::StrFormat("rank %d is slow, or the timeout is too short: it "
                            "was still making progress, %s",
                            rank, Describe(position)));
}

Finding Link(const Scene& scene, int rank) {
  const FlightEntry& transfer = *scene.position(rank).entry;
  const std::vector<int> partners =
      Partners(scene.record(rank).identity, transfer);
  // Of a group, those who finished had all their links.
  std::vector<int> ends = {rank};
  for (int partner : partners) {
    const Position& position = scene.position(partner);
    if (partners.size() == 1 || (position.what == What::kWaiting &&
                                 SameTransfer(*position.entry, transfer))) {
      ends.push_back(partner);
    }
  }
  const std::string unfinished =
      absl::StrCat(Place(transfer), ", and it had not finished ",
                   Seconds(Age(scene, rank)), " later");
  if (ends.size() == 2) {
    return scene.Blame(FindingKind::kLink, ends,
                       absl::StrCat("the link between ", RankList(ends),
                                    " is cut: both posted ", unfinished));
  }
  if (ends.size() == 1)
    ends.insert(ends.end(), partners.begin(), partners.end());
  std::ranges::sort(ends);
  return {.kind = FindingKind::kLink,
          .candidates = ends,
          .explanation = absl::StrCat("a link among ", RankList(ends),
                                      " is cut: all posted ", unfinished)};
}

// Every one of `ranks` waits for another of them.
Finding Deadlock(const Scene& scene, const std::set<int>& ranks) {
  std::vector<int> path = {*ranks.begin()};
  while (std::ranges::count(path, path.back()) == 1) {
    path.push_back(scene.position(path.back()).waits_for[0]);
  }
  path.erase(path.begin(), std::ranges::find(path, path.back()));
  std::string text = "deadlock";
  for (size_t i = 0; i + 1 < path.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? ": " : ", ", "rank ", path[i], " is ",
                    Describe(scene.position(path[i])), " for rank ",
                    path[i + 1]);
  }
  path.pop_back();
  return scene.Blame(FindingKind::kDeadlock, path, text);
}

}  // namespace

std::optional<Finding> FindStall(const Scene& scene) {
  const bool timed_out = scene.trigger == Scene::Trigger::kTimeout;
  // A rank in unusually long compute counts even if no wait leads to it: the
  // others may be held up in the trainer's own collectives.
  std::vector<int> start;
  for (const auto& [rank, view] : scene.ranks) {
    const What what = view.position.what;
    if (timed_out ? rank == scene.first ||
                        (what == What::kWorking && IsUnusual(scene, rank))
                  : what != What::kOutside && IsUnusual(scene, rank)) {
      start.push_back(rank);
    }
  }
  if (start.empty()) return std::nullopt;
  const std::set<int> reached = Reach(scene.ranks, start);

  std::vector<int> roots;
  for (int rank : reached) {
    if (scene.position(rank).waits_for.empty()) roots.push_back(rank);
  }
  if (roots.empty()) return Deadlock(scene, reached);
  std::ranges::stable_sort(roots, std::greater(),
                           [&](int rank) { return Age(scene, rank); });
  // A root that has only just arrived is not what the timeout was spent on.
  const FlightTime least =
      timed_out ? std::min(kNoticeable, Age(scene, scene.first) / 2) : 0;
  const auto having = [&](std::initializer_list<What> kinds) {
    std::vector<int> found;
    for (int rank : roots) {
      const What what = scene.position(rank).what;
      if (std::ranges::find(kinds, what) == kinds.end()) continue;
      if (what == What::kUnknown ||
          (timed_out ? Age(scene, rank) >= least : IsUnusual(scene, rank))) {
        found.push_back(rank);
      }
    }
    return found;
  };

  if (auto ranks = having({What::kWorking, What::kBetween}); !ranks.empty()) {
    if (scene.position(ranks[0]).until != 0) return Slow(scene, ranks[0]);
    std::erase_if(ranks, [&](int rank) { return scene.position(rank).until; });
    return Stuck(scene, ranks);
  }
  if (const auto ranks = having({What::kWaiting}); !ranks.empty()) {
    return Link(scene, ranks[0]);
  }
  if (const auto ranks = having({What::kUnknown}); !ranks.empty()) {
    return Finding{
        .candidates = ranks,
        .explanation = absl::StrCat(
            "the waits lead to ", RankList(ranks),
            ", where the records are missing or end: the fault is there, or on "
            "a link to there")};
  }
  if (const auto ranks = having({What::kOutside}); !ranks.empty()) {
    return scene.Blame(
        FindingKind::kOutside, ranks,
        absl::StrCat(RankList(ranks), ranks.size() == 1 ? " has" : " have",
                     " been ", Describe(scene.position(ranks[0])), ", for ",
                     Seconds(Age(scene, ranks[0]))));
  }
  if (const auto ranks = having({What::kStarting}); !ranks.empty()) {
    const std::vector<int> starting = scene.Where(
        [](const FlightRecord& record) { return record.ready == 0; });
    return Finding{.candidates = starting,
                   .explanation = absl::StrCat(
                       "start-up did not finish on ", RankList(starting),
                       ", though every rank began it; check their links")};
  }
  if (timed_out) return Slow(scene, roots[0]);
  return std::nullopt;
}

std::optional<Finding> FindStraggler(const Scene& scene) {
  constexpr int kFactor = 3;
  constexpr FlightTime kLeast = 50'000'000;
  // Each rank's median time of compute in a training step.
  std::vector<std::pair<FlightTime, int>> busy;
  for (const auto& [rank, view] : scene.ranks) {
    if (view.record == nullptr) continue;
    std::vector<FlightTime> steps;
    std::optional<FlightTime> sum;
    FlightTime stream_free = 0;
    for (const FlightEntry& entry : view.record->entries) {
      if (entry.kind == FlightKind::kStepBegin) sum = 0;
      if (entry.kind == FlightKind::kCompute && sum) {
        const FlightTime took =
            entry.enqueued ? entry.done - std::max(entry.start, stream_free)
                           : entry.end - entry.start;
        *sum += std::clamp<FlightTime>(took, 0, FlightTime{1} << 40);
      }
      if (entry.kind == FlightKind::kCompute ||
          entry.kind == FlightKind::kWait) {
        stream_free = std::max(stream_free, entry.done);
      }
      if (entry.kind == FlightKind::kStepEnd && sum && entry.training) {
        steps.push_back(*sum);
      }
    }
    if (steps.size() < 2) continue;
    std::ranges::sort(steps);
    busy.emplace_back(steps[(steps.size() - 1) / 2], rank);
  }
  if (busy.size() < 2) return std::nullopt;
  std::ranges::sort(busy, std::greater());
  const FlightTime others = busy[1].first;
  const auto [time, rank] = busy[0];
  // A device's times are only as fine as the heartbeat.
  const bool coarse = scene.record(rank).identity.device != "cpu";
  if (time / kFactor < others || time < (coarse ? 4 * kNoticeable : kLeast)) {
    return std::nullopt;
  }
  return Finding{
      .kind = FindingKind::kSlow,
      .culprits = {rank},
      .explanation = absl::StrFormat(
          "rank %d is slow: it computes for %s a step, and no other rank for "
          "more than %s",
          rank, Seconds(time), Seconds(others))};
}

}  // namespace pipeloom::flight
