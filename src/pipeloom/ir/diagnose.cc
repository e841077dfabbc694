#include "pipeloom/ir/diagnose.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/flight/causes.h"
#include "pipeloom/ir/text.h"

namespace pipeloom {
namespace flight {
namespace {

using Trigger = Scene::Trigger;
using What = Position::What;
using Records = std::vector<const FlightRecord*>;

// Splits the records into sets of ranks that talk to each other.
std::vector<Records> Jobs(const std::vector<FlightRecord>& records) {
  std::map<int, int> parent;
  const auto root = [&](int rank) {
    parent.try_emplace(rank, rank);
    while (parent[rank] != rank) rank = parent[rank] = parent[parent[rank]];
    return rank;
  };
  for (const FlightRecord& record : records) {
    for (int partner : Partners(record.identity)) {
      const int a = root(record.identity.global_rank);
      const int b = root(partner);
      parent[std::max(a, b)] = std::min(a, b);
    }
  }
  std::map<int, Records> by_root;
  for (const FlightRecord& record : records) {
    by_root[root(record.identity.global_rank)].push_back(&record);
  }
  std::vector<Records> jobs;
  jobs.reserve(by_root.size());
  for (auto& [rank, job] : by_root) jobs.push_back(std::move(job));
  return jobs;
}

Trigger Classify(const absl::Status& failure) {
  // A hook may return any code.
  if (absl::StrContains(failure.message(), "hook failed") &&
      !absl::IsAborted(failure)) {
    return Trigger::kError;
  }
  if (absl::IsDeadlineExceeded(failure)) return Trigger::kTimeout;
  if (absl::IsUnavailable(failure)) return Trigger::kConnection;
  return absl::IsAborted(failure) ? Trigger::kHearsay : Trigger::kError;
}

Scene SetScene(const Records& records) {
  Scene scene;
  FlightTime earliest = 0;
  const auto consider = [&](const FlightRecord& record, Trigger trigger,
                            FlightTime time) {
    // Word of a failure follows it, even where the clocks say otherwise.
    const FlightTime order =
        time + (trigger == Trigger::kHearsay ? kNoticeable : 0);
    if (time == 0 || (earliest != 0 && order >= earliest)) return;
    earliest = order;
    scene = {trigger, record.identity.global_rank, time};
  };
  for (const FlightRecord* record : records) {
    consider(*record, Classify(record->failure), record->failed);
    consider(*record, Trigger::kSignal, record->signalled);
  }
  if (scene.trigger == Trigger::kNothing) {
    // Files are read one by one, so only the first one's moment is in them all.
    FlightTime read = 0;
    for (const FlightRecord* record : records) {
      scene.moment = std::max(scene.moment, LastSeen(*record));
      if (record->open_at == 0) continue;
      read = read == 0 ? record->open_at : std::min(read, record->open_at);
    }
    if (read != 0) scene.moment = read;
  }
  scene.ranks = TakeSnapshot(records, scene.moment);
  return scene;
}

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

// Who has not run for a noticeable time.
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

Finding OwnError(const Scene& scene) {
  const std::string message(scene.record(scene.first).failure.message());
  // Every rank reports a refused handshake, so the first is no more to blame.
  if (absl::StrContains(message, " disagree on ")) {
    return {.kind = FindingKind::kMismatch,
            .candidates = scene.Where([](const auto&) { return true; }),
            .explanation = message};
  }
  const bool mismatch = absl::StrContains(message, "shapes are static") ||
                        absl::StrContains(message, "size mismatch");
  // The executor starts an error with its rank in the pipeline, and the action.
  const std::string own =
      absl::StrCat("rank ", scene.record(scene.first).identity.rank, ", ");
  const Position& position = scene.position(scene.first);
  const std::string detail =
      message.starts_with(own) && position.entry != nullptr
          ? absl::StrCat("in step ", position.entry->step, " at ",
                         message.substr(own.size()))
          : absl::StrCat(Describe(position), ": ", message);
  return scene.Blame(
      mismatch ? FindingKind::kMismatch : FindingKind::kError, {scene.first},
      absl::StrCat("rank ", scene.first, " failed first, ", detail));
}

// A lost connection, a signal or a record that just ends: who went first?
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

Finding Hearsay(const Scene& scene) {
  const std::vector<int> unseen = scene.Unseen();
  if (unseen.empty()) return OwnError(scene);
  return {.candidates = unseen,
          .explanation = absl::StrCat(
              "the failure began where the records are missing or end, on ",
              RankList(unseen), "; rank ", scene.first,
              " heard: ", scene.record(scene.first).failure.message())};
}

Finding Healthy(const Scene& scene) {
  const std::vector<int> all = scene.Where([](const auto&) { return true; });
  const bool runs =
      !scene.Where([](const auto& record) { return record.open_at; }).empty();
  const bool between_steps = std::ranges::all_of(all, [&](int rank) {
    return scene.position(rank).what == What::kOutside;
  });
  if (!runs && !between_steps) {
    return {.candidates = scene.Unseen(),
            .explanation = absl::StrCat(
                "the records of ", RankList(all),
                " end together with no sign of a fault: the whole job was "
                "killed, or they were copied while it ran")};
  }
  return {.kind = FindingKind::kHealthy,
          .explanation =
              absl::StrCat("no fault on ", RankList(all), ": ",
                           !runs           ? "the job ended between steps"
                           : between_steps ? "the job is running, outside Step"
                                           : "the job is making progress")};
}

Finding Explain(const Scene& scene) {
  if (auto mismatch = FindMismatch(scene)) return *mismatch;
  if (auto silence = FindSilence(scene)) return *silence;
  if (scene.trigger == Trigger::kError) return OwnError(scene);
  if (scene.trigger == Trigger::kHearsay) return Hearsay(scene);
  if (scene.trigger == Trigger::kTimeout) return *FindStall(scene);
  if (auto departure = FindDeparture(scene)) return *departure;
  return FindStraggler(scene).value_or(Healthy(scene));
}

// "; ranks 1 and 3 wait for it, rank 0 waits for rank 1"
std::string WhoWaits(const Scene& scene, const Finding& finding) {
  constexpr size_t kMostClauses = 4;
  std::vector<int> queue =
      finding.culprits.empty() ? finding.candidates : finding.culprits;
  const bool single = queue.size() == 1;
  std::set<int> named(queue.begin(), queue.end());
  std::vector<std::string> clauses;
  std::vector<int> rest;
  for (size_t next = 0; next < queue.size(); ++next) {
    const int target = queue[next];
    std::vector<int> waiting;
    for (const auto& [rank, view] : scene.ranks) {
      if (std::ranges::count(view.position.waits_for, target) > 0 &&
          named.insert(rank).second) {
        waiting.push_back(rank);
      }
    }
    queue.insert(queue.end(), waiting.begin(), waiting.end());
    if (clauses.size() == kMostClauses) {
      rest.insert(rest.end(), waiting.begin(), waiting.end());
    } else if (!waiting.empty()) {
      clauses.push_back(absl::StrCat(
          RankList(waiting), waiting.size() == 1 ? " waits" : " wait", " for ",
          single && next == 0 ? "it" : RankList({target})));
    }
  }
  if (!rest.empty()) clauses.push_back("and behind them " + RankList(rest));
  return clauses.empty() ? "" : "; " + absl::StrJoin(clauses, ", ");
}

std::string Fate(const FlightRecord& record) {
  if (record.failed != 0) {
    switch (Classify(record.failure)) {
      case Trigger::kTimeout:
        return "timed out";
      case Trigger::kConnection:
        return "lost a connection";
      case Trigger::kHearsay:
        return "was told of the failure";
      default:
        return absl::StrCat("failed: ", record.failure.message());
    }
  }
  if (record.signalled != 0) return absl::StrCat("got signal ", record.signal);
  if (record.closed != 0) return "ended";
  return record.open_at != 0 ? "its process exists" : "its process is gone";
}

void Summarize(const Scene& scene, Diagnosis& diagnosis) {
  std::vector<int> missing;
  std::vector<int> cut_off;
  std::vector<int> overwritten;
  for (const auto& [rank, view] : scene.ranks) {
    if (view.record == nullptr) {
      missing.push_back(rank);
      continue;
    }
    const FlightRecord& record = *view.record;
    const Position& position = view.position;
    if (record.cut_off) {
      cut_off.push_back(rank);
    } else if (position.what == What::kUnknown) {
      overwritten.push_back(rank);
    }
    diagnosis.ranks.push_back(
        {rank, record.identity.pipeline, Printable(record.identity.host),
         record.identity.pid, position.waits_for,
         Printable(absl::StrCat(Describe(position),
                                position.waits_for.empty()
                                    ? ""
                                    : " for " + RankList(position.waits_for),
                                "; ", Fate(record)))});
  }
  const auto note = [&](const std::vector<int>& ranks, const char* text) {
    if (!ranks.empty()) diagnosis.notes.push_back(text + RankList(ranks));
  };
  note(missing, "no record, so nothing can be seen, of ");
  note(cut_off, "entries are cut off or damaged in the record of ");
  note(overwritten, "later entries have replaced the moment in question on ");
}

}  // namespace
}  // namespace flight

Diagnosis Diagnose(const FlightFolder& folder) {
  Diagnosis diagnosis = {.attempt = folder.attempt, .notes = folder.problems};
  std::vector<size_t> by_signal;
  for (const flight::Records& records : flight::Jobs(folder.records)) {
    const flight::Scene scene = flight::SetScene(records);
    Finding finding = flight::Explain(scene);
    if (finding.kind != FindingKind::kHealthy) {
      finding.explanation += flight::WhoWaits(scene, finding);
    }
    finding.explanation = Printable(finding.explanation);
    if (finding.kind == FindingKind::kDead &&
        scene.record(finding.culprits[0]).signalled != 0) {
      by_signal.push_back(diagnosis.findings.size());
    }
    diagnosis.findings.push_back(std::move(finding));
    flight::Summarize(scene, diagnosis);
  }
  // A launcher ends every pipeline when one of them fails.
  if (std::ranges::count_if(diagnosis.findings, [](const Finding& finding) {
        return !finding.culprits.empty();
      }) > std::ssize(by_signal)) {
    for (size_t index : by_signal) {
      Finding& finding = diagnosis.findings[index];
      finding = {.explanation = finding.explanation};
    }
  }
  std::ranges::sort(diagnosis.ranks, {}, &RankSummary::global_rank);
  if (!folder.other_attempts.empty()) {
    diagnosis.notes.push_back(absl::StrCat(
        "this is attempt ", folder.attempt, "; --attempt shows the others: ",
        absl::StrJoin(folder.other_attempts, ", ")));
  }
  return diagnosis;
}

}  // namespace pipeloom
