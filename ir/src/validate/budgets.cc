#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/validate/policies.h"
#include "pipeloom/ir/simulator.h"

namespace pipeloom::validation {
namespace {

// Rounding in a sum of costs must not fail a schedule that is on its budget.
bool Exceeds(double value, double budget) {
  return value > budget + 1e-9 * std::abs(budget);
}

void CheckMemory(const Schedule& schedule, int rank, double peak,
                 const ValidateOptions& options, DiagnosticList& errors) {
  if (!Exceeds(peak, *options.max_memory)) return;
  errors.Add([&] {
    const std::vector<Action>& row = schedule.rows[rank];
    int first = kNone, highest = kNone;
    double level = 0;
    for (int index = 0; index < row.size() && highest == kNone; ++index) {
      const double reached = ApplyMemory(row[index], options.costs, level);
      if (first == kNone && Exceeds(reached, *options.max_memory))
        first = index;
      if (reached >= peak) highest = index;
    }
    Diagnostic fault{
        .code = DiagnosticCode::kMemory,
        .message = absl::StrFormat(
            "rank %d's memory peaks at %.10g, and passes the budget of %.10g "
            "at %s",
            rank, peak, *options.max_memory, ToString(row[first])),
        .at = {rank, first},
        .remedy =
            HasBackward(schedule)
                ? "run a backward or a W before it, or let `pipeloom tune "
                  "--max-memory` find a schedule that fits"
                : "a forward-only schedule frees nothing; if its forwards keep "
                  "no activations, set \"memory_forward\" to 0 in the costs"};
    if (highest != first) {
      fault.notes.push_back(
          {"the peak is at " + ToString(row[highest]), {rank, highest}});
    }
    return fault;
  });
}

// Points to the longest wait of the busiest rank, whose idle share the bubble
// is.
Diagnostic ExplainBubble(const Schedule& schedule, const Timeline& timeline,
                         double budget) {
  Diagnostic fault{
      .code = DiagnosticCode::kBubble,
      .message = absl::StrFormat(
          "the bubble is %.6g of a step of %.10g, over the budget of %.6g",
          timeline.bubble, timeline.step, budget),
      .remedy =
          "use more microbatches, or let `pipeloom tune` find a tighter "
          "schedule"};
  double most_busy = -1;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    double busy = 0, clock = 0, longest = 0;
    int after_wait = kNone;
    for (int index = 0; index < schedule.rows[rank].size(); ++index) {
      if (!IsCompute(schedule.rows[rank][index].kind)) continue;
      const Interval& interval = timeline.rows[rank][index];
      if (interval.start - clock > longest) {
        longest = interval.start - clock;
        after_wait = index;
      }
      busy += interval.end - interval.start;
      clock = interval.end;
    }
    if (busy <= most_busy) continue;
    most_busy = busy;
    fault.at = {rank, after_wait};
    fault.notes = {{absl::StrFormat(
        "rank %d is the busiest; its longest wait is %.10g, %s", rank,
        after_wait == kNone ? timeline.step - clock : longest,
        after_wait == kNone ? "after its last action"
                            : "before " + ToString(schedule.at(fault.at)))}};
  }
  return fault;
}

}  // namespace

void CheckExpectations(const Schedule& schedule, const ExpectedSize& expect,
                       DiagnosticList& errors) {
  const auto compare = [&](const char* key, int expected, int found,
                           const std::string& subject, const char* what) {
    if (expected == 0 || expected == found) return true;
    errors.Add([&] {
      return Diagnostic{
          .code = DiagnosticCode::kExpectation,
          .message = absl::StrFormat("expected %s=%d, but %s has %d %s", key,
                                     expected, subject, found, what),
          .remedy =
              "make the schedule for the job's size, or correct --expect"};
    });
    return false;
  };
  compare("p", expect.ranks, schedule.num_ranks(), "the schedule", "rank(s)");
  compare("m", expect.microbatches, schedule.num_microbatches, "the schedule",
          "microbatch(es)");
  std::vector<int> stages(schedule.rows.size());
  for (int rank : schedule.placement) {
    if (rank >= 0 && rank < stages.size()) ++stages[rank];
  }
  for (int rank = 0; rank < stages.size(); ++rank) {
    if (!compare("v", expect.stages_per_rank, stages[rank],
                 absl::StrFormat("rank %d", rank), "stage(s)")) {
      break;
    }
  }
}

void CheckBudgets(const Schedule& schedule, const ValidateOptions& options,
                  DiagnosticList& errors) {
  if (!options.max_memory && !options.max_bubble) return;
  const absl::StatusOr<Timeline> timeline =
      Simulate(schedule, options.costs, options.queues);
  if (!timeline.ok()) return;
  if (options.max_bubble &&
      Exceeds(timeline->bubble - 1e-12, *options.max_bubble)) {
    errors.Add([&] {
      return ExplainBubble(schedule, *timeline, *options.max_bubble);
    });
  }
  for (int rank = 0; options.max_memory && rank < schedule.num_ranks(); ++rank)
    CheckMemory(schedule, rank, timeline->peak_memory[rank], options, errors);
}

}  // namespace pipeloom::validation
