// CheckBaseline() of policies.h.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/validate/policies.h"
#include "pipeloom/ir/changes.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::validation {
namespace {

constexpr int kListedEdits = 5;

absl::StatusOr<Figures> FiguresOfBaseline(const Schedule& schedule,
                                          const ValidateOptions& options,
                                          const absl::StatusOr<Schedule>& old) {
  PIPELOOM_RETURN_IF_ERROR(old.status());
  const Faults faults = FindFaults(*old, {options.queues, 1, /*advise=*/false});
  if (!faults.errors.empty())
    return absl::InvalidArgumentError(faults.errors.kept().front().message);
  if (options.baseline_model) {
    const absl::StatusOr<Costs> own = StageCosts(*options.baseline_model, *old);
    if (own.ok()) return Simulate(*old, *own, options.queues);
  }
  if (options.model && old->num_stages() != schedule.num_stages()) {
    const absl::StatusOr<Costs> own = StageCosts(
        {options.model->layers, std::nullopt, options.model->recompute}, *old);
    if (own.ok()) return Simulate(*old, *own, options.queues);
  }
  PIPELOOM_ASSIGN_OR_RETURN(
      Figures figures,
      Simulate(
          *old,
          SpreadCosts(options.costs, schedule.num_stages(), old->num_stages()),
          options.queues));
  figures.stage_share =
      static_cast<double>(schedule.num_stages()) / old->num_stages();
  return figures;
}

std::string SizeInWords(const Schedule& schedule) {
  return absl::StrCat(
      Count(schedule.num_ranks(), "rank", "ranks"), ", ",
      Count(schedule.num_stages(), "stage", "stages"), " and ",
      Count(schedule.num_microbatches, "microbatch", "microbatches"));
}

// The changes between two versions, with their places in the second.
class Edits {
 public:
  Edits(const Schedule& before, const Schedule& after, const Costs& costs)
      : whole_(after), before_(before), after_(after) {
    if (HasMessages(before) != HasMessages(after)) {
      before_ = WithoutMessages(std::move(before_));
      after_ = WithoutMessages(std::move(after_));
    }
    changes = FindChanges(before_, after_);
    CostChanges(before_, after_, costs, changes);
  }

  std::string Text(const Change& change) const {
    return absl::StrCat("rank ", change.place().rank, ": ",
                        ToString(change.kind), " ",
                        Describe(change, before_, after_));
  }

  ActionRef Place(const Change& change) const {
    if (change.after.rank == kNone ||
        HasMessages(after_) == HasMessages(whole_))
      return change.after;
    const std::vector<Action>& row = whole_.rows[change.after.rank];
    const auto found = std::ranges::find(row, after_.at(change.after));
    return {change.after.rank, static_cast<int>(found - row.begin())};
  }

  std::vector<Change> changes;

 private:
  const Schedule& whole_;
  Schedule before_, after_;
};

}  // namespace

Comparison CheckBaseline(const Schedule& schedule, const Figures* figures,
                         const ValidateOptions& options, DiagnosticList& errors,
                         std::vector<Diagnostic>& remarks) {
  const auto& [name, old] = options.baseline.value();
  Comparison comparison{name, absl::IsNotFound(old.status())};
  if (comparison.is_new || figures == nullptr) return comparison;
  const absl::StatusOr<Figures> was = FiguresOfBaseline(schedule, options, old);
  if (!was.ok()) {
    remarks.push_back(
        {.code = DiagnosticCode::kBaseline,
         .severity = Severity::kWarning,
         .message = Printable(
             absl::StrCat("nothing is compared, since the file is at fault in ",
                          name, ": ", was.status().message()))});
    return comparison;
  }
  comparison.figures = *was;
  if (*old == schedule && !options.baseline_model) return comparison;
  if (SizeInWords(*old) != SizeInWords(schedule)) {
    remarks.push_back(
        {.code = DiagnosticCode::kBaseline,
         .severity = Severity::kNote,
         .message = absl::StrCat("the size went from ", SizeInWords(*old),
                                 " to ", SizeInWords(schedule),
                                 "; both are timed on the same model")});
  }
  const Edits edits(*old, schedule, options.costs);
  comparison.changes = std::ssize(edits.changes);
  for (const Change& change : edits.changes) {
    if (comparison.edits.size() == kListedEdits) break;
    if (std::max({change.cost.step, change.cost.step_by_itself,
                  change.cost.memory}) > 0)
      comparison.edits.push_back({edits.Text(change), change.cost});
  }

  const auto hold = [&](DiagnosticCode code, const char* what, double before,
                        double now, const std::string& trend, double tolerance,
                        double ChangeCost::* cost) {
    if (!Exceeds(now, before * (1 + tolerance))) return;
    errors.Add([&] {
      Diagnostic fault{
          .code = code,
          .message = absl::StrFormat(
              "the %s has grown since %s: %s, where %g%% is allowed", what,
              Printable(name), trend, 100 * tolerance)};
      const auto worst = std::ranges::max_element(
          edits.changes, {}, [&](const Change& c) { return c.cost.*cost; });
      if (worst != edits.changes.end() && worst->cost.*cost > 0) {
        fault.at = edits.Place(*worst);
        fault.remedy = absl::StrCat(
            "undo the costliest edit (", edits.Text(*worst), "), which adds ",
            cost == &ChangeCost::memory
                ? MemoryText(worst->cost.memory, figures->has_units)
                : TimeText(*figures, worst->cost.step));
      }
      for (const Change& change : edits.changes) {
        if (code != DiagnosticCode::kSlowdown ||
            change.cost.step_by_itself == 0 ||
            fault.notes.size() == kListedEdits)
          continue;
        if (fault.at.rank == kNone) fault.at = edits.Place(change);
        fault.notes.push_back(
            {absl::StrCat(edits.Text(change), ", which by itself adds ",
                          Number(change.cost.step_by_itself)),
             edits.Place(change)});
      }
      return fault;
    });
  };
  hold(DiagnosticCode::kSlowdown, "step", was->step, figures->step,
       StepTrend(*was, *figures), options.max_slowdown, &ChangeCost::step);
  hold(DiagnosticCode::kMemoryGrowth, "peak memory", was->most_memory(),
       figures->most_memory(), MemoryTrend(*was, *figures),
       options.max_memory_growth, &ChangeCost::memory);
  return comparison;
}

}  // namespace pipeloom::validation
