#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/verify/checks.h"
#include "pipeloom/ir/limits.h"

namespace pipeloom::verify {
namespace {

void Report(DiagnosticList& errors, DiagnosticCode code, std::string message,
            std::string remedy = "") {
  errors.Add([&] {
    return Diagnostic{.code = code,
                      .message = std::move(message),
                      .remedy = std::move(remedy)};
  });
}

bool WithinLimit(DiagnosticList& errors, int64_t count, int64_t limit,
                 const char* what) {
  if (count <= limit) return true;
  Report(errors, DiagnosticCode::kLimit,
         absl::StrFormat("the schedule has %d %s; the limit is %d", count, what,
                         limit));
  return false;
}

bool CheckSkips(const Schedule& schedule, DiagnosticList& errors) {
  std::vector<Skip> skips = schedule.skips;
  std::ranges::sort(skips);
  bool sound = true;
  for (int i = 0; i < skips.size(); ++i) {
    const Skip& skip = skips[i];
    const char* fault = nullptr;
    if (int64_t{skip.destination} - skip.source < 2) {
      fault = "does not lead past the next stage";
    } else if (skip.source < 0 || skip.destination >= schedule.num_stages()) {
      fault = "names a stage that does not exist";
    } else if (i > 0 && skip == skips[i - 1]) {
      fault = "is listed twice";
    } else {
      continue;
    }
    sound = false;
    Report(errors, DiagnosticCode::kPlacement,
           absl::StrFormat("the skip connection from stage %d to stage %d %s",
                           skip.source, skip.destination, fault),
           "remove it, or correct its stages");
  }
  return sound;
}

// A stage at kNone is one that no row of a file holds; it is reported later,
// as missing.
bool CheckPlacement(const Schedule& schedule, DiagnosticList& errors) {
  bool sound = true;
  for (int stage = 0; stage < schedule.num_stages(); ++stage) {
    const int rank = schedule.placement[stage];
    if (rank >= kNone && rank < schedule.num_ranks()) continue;
    sound = false;
    Report(errors, DiagnosticCode::kPlacement,
           absl::StrFormat("stage %d is placed on rank %d, but the ranks are 0 "
                           "to %d",
                           stage, rank, schedule.num_ranks() - 1),
           "correct the placement, or add that rank's row");
  }
  return sound;
}

// For a schedule that lacks nearly everything, most often through one mistyped
// number: points to the highest numbers instead of listing the gaps.
Diagnostic FarTooFewActions(const Schedule& schedule, int64_t actions) {
  const bool blame_stage = schedule.num_stages() > schedule.num_microbatches;
  Diagnostic fault{
      .code = DiagnosticCode::kMissingAction,
      .message = absl::StrFormat(
          "%d stage(s) and %d microbatch(es) need %d forwards, but there are "
          "only %d action(s) in all",
          schedule.num_stages(), schedule.num_microbatches,
          int64_t{schedule.num_stages()} * schedule.num_microbatches, actions),
      .remedy =
          "stages and microbatches count from 0 without gaps; look for a "
          "mistyped number"};
  int highest = kNone;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      ForEachPart(schedule.rows[rank][index], [&](const Action& part) {
        const int number = blame_stage ? part.stage : part.microbatch;
        if (number <= highest) return;
        highest = number;
        fault.at = {rank, index};
      });
    }
  }
  return fault;
}

}  // namespace

bool CheckShape(const Schedule& schedule, DiagnosticList& errors) {
  int64_t actions = 0;
  for (const std::vector<Action>& row : schedule.rows) actions += row.size();
  const int64_t stages = schedule.placement.size();
  const int64_t microbatches = schedule.num_microbatches;
  if (!WithinLimit(errors, schedule.rows.size(), kMaxRanks, "ranks") ||
      !WithinLimit(errors, stages, kMaxStages, "stages") ||
      !WithinLimit(errors, microbatches, kMaxMicrobatches, "microbatches") ||
      !WithinLimit(errors, actions, kMaxActions, "actions")) {
    return false;
  }
  if (actions == 0 || stages == 0 || microbatches < 1) {
    Report(errors, DiagnosticCode::kMissingAction,
           absl::StrFormat("the schedule has no %s", actions == 0 ? "actions"
                                                     : stages == 0
                                                         ? "stages"
                                                         : "microbatches"),
           "a schedule needs at least one forward, such as 0F0");
    return false;
  }
  const bool placed = CheckPlacement(schedule, errors);
  if (!CheckSkips(schedule, errors) || !placed) return false;
  if (stages * microbatches > 2 * actions + 65'536) {
    errors.Add([&] { return FarTooFewActions(schedule, actions); });
    return false;
  }
  const int64_t edges = stages - 1 + schedule.skips.size();
  return WithinLimit(errors, edges * microbatches, kMaxHandovers,
                     "handovers (edges between stages, times microbatches)");
}

}  // namespace pipeloom::verify
