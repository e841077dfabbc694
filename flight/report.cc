// A Diagnosis as people read it.

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "flight/diagnose.h"
#include "flight/snapshot.h"

namespace pipeloom {
namespace {

std::vector<int> Union(const std::vector<Finding>& findings,
                       std::vector<int> Finding::* list) {
  std::set<int> ranks;
  for (const Finding& finding : findings) {
    ranks.insert((finding.*list).begin(), (finding.*list).end());
  }
  return {ranks.begin(), ranks.end()};
}

bool ShowsNoFault(const std::vector<Finding>& findings) {
  return std::ranges::all_of(findings, [](const Finding& finding) {
    return finding.kind == FindingKind::kHealthy;
  });
}

}  // namespace

std::string ToString(FindingKind kind) {
  constexpr const char* kNames[] = {"healthy", "stuck",    "slow",   "dead",
                                    "frozen",  "outside",  "error",  "mismatch",
                                    "link",    "deadlock", "unknown"};
  return kNames[static_cast<int>(kind)];
}

std::vector<int> Diagnosis::culprits() const {
  return Union(findings, &Finding::culprits);
}

std::vector<int> Diagnosis::candidates() const {
  return Union(findings, &Finding::candidates);
}

bool Diagnosis::healthy() const {
  return ShowsNoFault(findings) && other_faults.empty();
}

std::string Diagnosis::explanation() const {
  const bool all_well = ShowsNoFault(findings);
  std::vector<std::string> lines;
  for (const Finding& finding : findings) {
    if (finding.kind == FindingKind::kHealthy && !all_well) continue;
    lines.push_back(finding.explanation);
  }
  lines.insert(lines.end(), other_faults.begin(), other_faults.end());
  return absl::StrJoin(lines, "\n");
}

std::string DiagnosisToText(const Diagnosis& diagnosis) {
  std::string text;
  for (const Finding& finding : diagnosis.findings) {
    const bool is_all =
        finding.kind != FindingKind::kHealthy || diagnosis.other_faults.empty();
    absl::StrAppend(&text,
                    is_all ? ToString(finding.kind)
                           : absl::StrCat("attempt ", diagnosis.attempt),
                    ": ", finding.explanation, "\n");
    if (finding.candidates.empty()) continue;
    absl::StrAppend(&text, "candidates: ", flight::RankList(finding.candidates),
                    "\n");
  }
  for (const std::string& fault : diagnosis.other_faults)
    absl::StrAppend(&text, "but ", fault, "\n");
  int host_width = 4;
  for (const RankSummary& rank : diagnosis.ranks) {
    host_width = std::max<int>(host_width, rank.host.size());
  }
  const std::vector<int> culprits = diagnosis.culprits();
  absl::StrAppendFormat(&text, "\n  rank  pipeline  %-*s  %7s  state\n",
                        host_width, "host", "pid");
  for (const RankSummary& rank : diagnosis.ranks) {
    absl::StrAppendFormat(
        &text, "%c %4d  %8d  %-*s  %7d  %s\n",
        std::ranges::binary_search(culprits, rank.global_rank) ? '*' : ' ',
        rank.global_rank, rank.pipeline, host_width, rank.host, rank.pid,
        rank.state);
  }
  if (!diagnosis.notes.empty()) text += "\n";
  for (const std::string& note : diagnosis.notes) {
    absl::StrAppend(&text, "note: ", note, "\n");
  }
  return text;
}

}  // namespace pipeloom
