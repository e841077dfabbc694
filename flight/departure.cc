// Ranks that fell silent, died or left.

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "flight/scene.h"

namespace pipeloom::flight {
namespace {

using Trigger = Scene::Trigger;
using What = Position::What;

bool SaidNothing(const FlightRecord& record) {
  return record.failed == 0 && record.closed == 0 && record.signalled == 0;
}
bool Vanished(const FlightRecord& record) {
  return SaidNothing(record) && record.open_at == 0;
}

bool IsAwaited(const Scene& scene, int rank) {
  return std::ranges::any_of(scene.ranks, [&](const auto& other) {
    return std::ranges::count(other.second.position.waits_for, rank) > 0;
  });
}

}  // namespace

std::optional<Finding> FindSilence(const Scene& scene) {
  const FlightTime long_ago = scene.moment - kNoticeable;
  const auto paused = [&](const FlightRecord& record) {
    return record.pause_start < long_ago &&
           record.pause_end > scene.moment - kNoticeable / 2 &&
           record.pause_end - record.pause_start > kNoticeable;
  };
  const std::vector<int> silent = scene.Where([&](const FlightRecord& record) {
    const int rank = record.identity.global_rank;
    // A program may well exit between steps without destroying its executor.
    if (scene.trigger == Trigger::kNothing && record.open_at == 0 &&
        scene.position(rank).what == What::kOutside &&
        !IsAwaited(scene, rank)) {
      return false;
    }
    return (scene.trigger != Trigger::kNothing && paused(record)) ||
           (SaidNothing(record) && LastSeen(record) < long_ago);
  });
  if (silent.empty()) return std::nullopt;
  const FlightRecord& record = scene.record(silent[0]);
  const std::string who = RankList(silent);
  const std::string where = Describe(scene.position(silent[0]));
  if (paused(record)) {
    return scene.Blame(
        FindingKind::kFrozen, silent,
        absl::StrCat(who, " was frozen for ",
                     Seconds(record.pause_end - record.pause_start), " ",
                     where));
  }
  const std::string silence = Seconds(scene.moment - LastSeen(record));
  if (record.open_at != 0) {
    return scene.Blame(FindingKind::kFrozen, silent,
                       absl::StrCat(who, " froze ", where,
                                    ": the process exists, but none of ",
                                    "its threads had run for ", silence));
  }
  return scene.Blame(
      FindingKind::kDead, silent,
      absl::StrCat(who, " fell silent ", where, ", ", silence,
                   " before the rest: it died, was stopped or lost its host"));
}

std::optional<Finding> FindDeparture(const Scene& scene) {
  const FlightTime recent = scene.moment + kNoticeable;
  std::vector<int> accused;
  if (scene.trigger == Trigger::kConnection) {
    const Position& position = scene.position(scene.first);
    const FlightIdentity& identity = scene.record(scene.first).identity;
    if (position.entry != nullptr)
      accused = Partners(identity, *position.entry);
    if (accused.empty()) accused = Partners(identity);
  }
  // Of several, those to whom the connection was lost went first.
  const auto narrowed = [&](const std::vector<int>& ranks) {
    std::vector<int> both;
    std::ranges::copy_if(ranks, std::back_inserter(both), [&](int rank) {
      return std::ranges::count(accused, rank) > 0;
    });
    return both;
  };

  std::vector<int> gone = scene.Where([&](const FlightRecord& record) {
    return Vanished(record) && LastSeen(record) < recent;
  });
  if (scene.trigger == Trigger::kNothing &&
      (gone.size() + scene.Unseen().size() >= scene.ranks.size() ||
       std::ranges::all_of(gone, [&](int rank) {
         return scene.position(rank).what == What::kOutside;
       }))) {
    gone.clear();
  }
  // When a job that already hangs is ended, the hang is what matters.
  if (gone.size() != 1) {
    if (std::optional<Finding> stall = FindStall(scene)) return stall;
  }
  if (!narrowed(gone).empty()) gone = narrowed(gone);
  if (!gone.empty()) {
    return scene.Blame(
        FindingKind::kDead, gone,
        absl::StrCat(
            RankList(gone), " died ", Describe(scene.position(gone[0])),
            ", with no error of its own: it was killed, or it crashed"));
  }
  if (scene.trigger == Trigger::kNothing) return std::nullopt;

  std::vector<int> unseen = scene.Unseen();
  if (scene.trigger == Trigger::kConnection) unseen = narrowed(unseen);
  if (!unseen.empty()) {
    return Finding{
        .candidates = unseen,
        .explanation = absl::StrCat("rank ", scene.first,
                                    scene.trigger == Trigger::kSignal
                                        ? " was ended by a signal"
                                        : " lost a connection",
                                    ", perhaps because of ", RankList(unseen),
                                    ", where the records are missing or end")};
  }
  if (scene.trigger == Trigger::kSignal) {
    // Others that failed before any signal reached them were left behind.
    FlightTime noticed = 0;
    for (int rank : scene.Where([](const auto& r) { return r.failed != 0; })) {
      const FlightTime failed = scene.record(rank).failed;
      noticed = noticed == 0 ? failed : std::min(noticed, failed);
    }
    const std::vector<int> ended = scene.Where([&](const FlightRecord& record) {
      return record.signalled != 0 &&
             (noticed == 0 || record.signalled <= noticed);
    });
    const std::string text =
        absl::StrCat(RankList(ended), " got signal ",
                     scene.record(scene.first).signal, ", rank ", scene.first,
                     " while ", Describe(scene.position(scene.first)));
    if (ended.size() == scene.ranks.size()) return Finding{.explanation = text};
    return scene.Blame(FindingKind::kDead, ended, text);
  }
  const std::vector<int> left =
      narrowed(scene.Where([&](const FlightRecord& record) {
        return record.failed == 0 && record.closed != 0 &&
               record.closed < recent;
      }));
  if (!left.empty()) {
    return scene.Blame(FindingKind::kOutside, left,
                       absl::StrCat(RankList(left), " left the job ",
                                    Describe(scene.position(left[0])),
                                    ", while rank ", scene.first, " went on"));
  }
  return OwnError(scene);
}

}  // namespace pipeloom::flight
