#include "flight/diagnose.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "flight/scene.h"
#include "support/text.h"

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

Finding Healthy(const Scene& scene) {
  const std::vector<int> all = scene.Where([](const auto&) { return true; });
  const bool runs =
      !scene.Where([](const auto& record) { return record.open_at; }).empty();
  const bool between_steps = std::ranges::all_of(all, [&](int rank) {
    const What what = scene.position(rank).what;
    return what == What::kOutside || what == What::kUnknown;
  });
  const std::vector<int> unseen = scene.Unseen();
  if (!unseen.empty() && (runs || between_steps)) {
    return {.candidates = unseen,
            .explanation = absl::StrCat(
                "no record shows a fault, but ", runs ? "the state" : "the end",
                " of the job cannot be seen on ", RankList(unseen))};
  }
  const std::vector<int> cut_short =
      scene.Where([](const FlightRecord& record) {
        return record.closed == 0 && record.open_at == 0;
      });
  if (between_steps && !cut_short.empty()) {
    return {.candidates = cut_short,
            .explanation = absl::StrCat(
                RankList(cut_short),
                " stopped between steps, and no exit is on record: a kill, "
                "a crash or _exit() ended it, or the records were copied while "
                "it ran")};
  }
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

bool ShareAProcess(const std::vector<FlightRecord>& a,
                   const std::vector<FlightRecord>& b) {
  std::set<std::pair<std::string, int64_t>> processes;
  for (const FlightRecord& record : a)
    processes.emplace(record.identity.host, record.identity.pid);
  return std::ranges::any_of(b, [&](const FlightRecord& record) {
    return processes.contains({record.identity.host, record.identity.pid});
  });
}

Diagnosis DiagnoseAttempt(const std::vector<FlightRecord>& all, int attempt) {
  Diagnosis diagnosis = {.attempt = attempt};
  std::vector<size_t> by_signal;
  for (const Records& records : Jobs(all)) {
    const Scene scene = SetScene(records);
    Finding finding = Explain(scene);
    if (finding.kind != FindingKind::kHealthy) {
      finding.explanation += WhoWaits(scene, finding);
    }
    finding.explanation = Printable(finding.explanation);
    if (finding.kind == FindingKind::kDead &&
        scene.record(finding.culprits[0]).signalled != 0) {
      by_signal.push_back(diagnosis.findings.size());
    }
    diagnosis.findings.push_back(std::move(finding));
    Summarize(scene, diagnosis);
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
  return diagnosis;
}

}  // namespace
}  // namespace flight

Diagnosis Diagnose(const FlightFolder& folder) {
  Diagnosis diagnosis = flight::DiagnoseAttempt(folder.records, folder.attempt);
  std::vector<std::string> other_faults;
  for (const std::vector<FlightRecord>& records : folder.others) {
    Diagnosis other =
        flight::DiagnoseAttempt(records, records.front().identity.attempt);
    if (other.healthy()) continue;
    if (diagnosis.healthy() && flight::ShareAProcess(folder.records, records)) {
      diagnosis = std::move(other);
    } else {
      other_faults.push_back(
          absl::StrCat("attempt ", other.attempt, ": ", other.explanation()));
    }
  }
  std::vector<std::string>& unread =
      diagnosis.healthy() ? other_faults : diagnosis.notes;
  unread.insert(unread.begin(), folder.problems.begin(), folder.problems.end());
  diagnosis.other_faults = std::move(other_faults);
  std::set<int> attempts(folder.other_attempts.begin(),
                         folder.other_attempts.end());
  attempts.insert(folder.attempt);
  attempts.erase(diagnosis.attempt);
  if (!attempts.empty()) {
    diagnosis.notes.push_back(absl::StrCat(
        "this is attempt ", diagnosis.attempt,
        "; --attempt shows the others: ", absl::StrJoin(attempts, ", ")));
  }
  return diagnosis;
}

}  // namespace pipeloom
