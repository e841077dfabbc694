#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/formats/figures_json.h"
#include "ir/src/validate/policies.h"
#include "pipeloom/ir/analysis.h"
#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/moves.h"

namespace pipeloom::validation {
namespace {

// Each search for advice takes a while.
constexpr int kAdvisedRanks = 4;

// Advice must break nothing that holds now.
Acceptable KeepsTo(const ValidateOptions& options, const Figures& now) {
  return [&](const Figures& figures) {
    const auto breaks = [](std::optional<double> budget, double was,
                           double is) {
      return budget && Exceeds(is, std::max(*budget, was));
    };
    return !breaks(options.max_memory, now.most_memory(),
                   figures.most_memory()) &&
           !breaks(options.max_bubble, now.bubble, figures.bubble);
  };
}

Diagnostic ExplainMemory(const Schedule& schedule, const Analysis& analysis,
                         int rank, const ValidateOptions& options,
                         bool advises) {
  const std::vector<Action>& row = schedule.rows[rank];
  const RankAnalysis& account = analysis.ranks[rank];
  const double peak = analysis.timeline.peak_memory[rank];
  const MemoryParts& parts = analysis.timeline.parts[rank];
  const auto text = [&](double memory) {
    return options.costs.has_units ? MemoryText(memory, true)
                                   : absl::StrFormat("%.10g", memory);
  };
  int first = 0;
  MemoryWalk walk(row, analysis.timeline.rows[rank], options.costs,
                  parts.resident());
  const bool is_hopeless = Exceeds(walk.level, *options.max_memory);
  while (first < row.size() &&
         (!IsCompute(row[first].kind) ||
          !Exceeds(walk.Pass(first), *options.max_memory)))
    ++first;
  const bool in_row = first < row.size() && !is_hopeless;
  Diagnostic fault{
      .code = DiagnosticCode::kMemory,
      .message = absl::StrFormat(
          "rank %d's memory peaks at %s, and passes the budget of %s %s", rank,
          text(peak), text(*options.max_memory),
          in_row        ? "at " + ToString(row[first])
          : is_hopeless ? "before its first action"
                        : "in the optimiser's step"),
      .at = {rank, in_row ? first : kNone}};
  if (HasParts(analysis.timeline))
    fault.notes.push_back({Describe(parts, options.costs.has_units)});
  if (account.peak.rank != kNone) {
    fault.notes.push_back({absl::StrFormat("the peak is at %s, and holds %s",
                                           ToString(schedule.at(account.peak)),
                                           Describe(account.alive)),
                           account.peak});
  }
  if (!in_row) {
    fault.remedy =
        "no order helps; give the rank fewer layers, or shard its weights";
    return fault;
  }
  if (!HasBackward(schedule) && !options.costs.has_units) {
    fault.remedy =
        "a forward-only schedule frees nothing; if its forwards keep no "
        "activations, set \"memory_forward\" to 0 in the costs";
    return fault;
  }
  const std::optional<Advice> advice =
      advises ? AdviseOnMemory(schedule, analysis, options.costs, rank,
                               KeepsTo(options, analysis.timeline))
              : std::nullopt;
  if (!advice || !advice->move) return fault;
  const double left = advice->figures.peak_memory[rank];
  fault.remedy = absl::StrFormat(
      "%s; the rank then holds %s%s", Describe(*advice, analysis.timeline),
      text(left),
      Exceeds(left, *options.max_memory) ? ", which is still too much" : "");
  if (const ActionRef from = advice->move->from; from != fault.at)
    fault.notes.push_back({ToString(schedule.at(from)) + " is here", from});
  return fault;
}

// The bubble is the busiest rank's idle share. Its cause is the action whose
// move helps, or else what that rank waits longest for.
Diagnostic ExplainBubble(const Schedule& schedule, const Analysis& analysis,
                         const ValidateOptions& options) {
  const Timeline& timeline = analysis.timeline;
  const auto busiest =
      std::ranges::max_element(analysis.ranks, {}, &RankAnalysis::busy);
  const int rank = static_cast<int>(busiest - analysis.ranks.begin());
  const double ends = busiest->warm_up + busiest->drain;
  const double between = busiest->activations + busiest->gradients +
                         busiest->held + busiest->transfers;
  Diagnostic fault{
      .code = DiagnosticCode::kBubble,
      .message = absl::StrFormat(
          "the bubble is %.6g of a step of %.10g, over the budget of %.6g",
          timeline.bubble, timeline.step, *options.max_bubble),
      .at = {rank, kNone},
      .notes = {{absl::StrFormat(
          "rank %d is the busiest; it idles for %.10g between its actions, and "
          "for %.10g before and after them",
          rank, between, ends)}}};
  for (const Gap& gap : LongestGaps(schedule, analysis, {rank}, 1)) {
    fault.at = gap.next;
    fault.notes.push_back({absl::StrFormat("its longest wait is %.10g: %s",
                                           gap.time.end - gap.time.start,
                                           Describe(gap, schedule)),
                           gap.next});
  }
  const std::optional<Advice> advice = AdviseOnStep(
      schedule, analysis, options.costs, KeepsTo(options, timeline));
  if (!advice) {
    fault.notes.push_back(
        {"no single move was found to help; `pipeloom explain` gives the "
         "distance to the best possible"});
    return fault;
  }
  if (advice->move) fault.at = advice->move->from;
  fault.remedy = absl::StrFormat(
      "%s; the bubble is then %.6g%s", Describe(*advice, timeline),
      advice->figures.bubble,
      Exceeds(advice->figures.bubble - 1e-12, *options.max_bubble)
          ? ", which is still too much"
          : "");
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

void CheckBudgets(const Schedule& schedule, const Figures& figures,
                  const ValidateOptions& options, DiagnosticList& errors) {
  std::optional<Analysis> analysis;
  const auto analysed = [&]() -> const Analysis& {
    if (!analysis)
      analysis = Analyze(schedule, options.costs, options.queues).value();
    return *analysis;
  };
  if (options.max_bubble &&
      Exceeds(figures.bubble - 1e-12, *options.max_bubble))
    errors.Add([&] { return ExplainBubble(schedule, analysed(), options); });
  int advised = 0;
  for (int rank = 0; options.max_memory && rank < schedule.num_ranks();
       ++rank) {
    if (!Exceeds(figures.peak_memory[rank], *options.max_memory)) continue;
    errors.Add([&] {
      return ExplainMemory(schedule, analysed(), rank, options,
                           advised++ < kAdvisedRanks);
    });
  }
}

}  // namespace pipeloom::validation
