#include "pipeloom/viz/diff.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/place_messages.h"

namespace pipeloom {
namespace {

absl::StatusOr<ScheduleDiff::Side> Judge(Schedule schedule,
                                         const DiffOptions& options,
                                         int model_stages) {
  ScheduleDiff::Side side;
  absl::StatusOr<Figures> figures =
      PredictFigures(schedule, options.costs, model_stages);
  if (absl::IsInvalidArgument(figures.status())) return figures.status();
  side.verdict = figures.status();
  side.costs = SpreadCosts(options.costs, model_stages, schedule.num_stages());
  if (figures.ok()) {
    side.figures = *std::move(figures);
    // The simulator has checked the compute.
    if (!IsAllCompute(schedule)) side.verdict = Verify(schedule);
  }
  if (options.comms && side.verdict.ok() && !HasMessages(schedule)) {
    PIPELOOM_ASSIGN_OR_RETURN(schedule, PlaceMessages(schedule, side.costs));
  }
  std::ranges::sort(schedule.skips);
  side.schedule = std::move(schedule);
  return side;
}

}  // namespace

absl::StatusOr<ScheduleDiff> DiffSchedules(Schedule before, Schedule after,
                                           const DiffOptions& options) {
  const int stages =
      StagesOfModel(options.costs, {before.num_stages(), after.num_stages()});
  ScheduleDiff diff;
  PIPELOOM_ASSIGN_OR_RETURN(diff.before,
                            Judge(std::move(before), options, stages));
  PIPELOOM_ASSIGN_OR_RETURN(diff.after,
                            Judge(std::move(after), options, stages));
  Schedule& a = diff.before.schedule;
  Schedule& b = diff.after.schedule;
  PIPELOOM_RETURN_IF_ERROR(
      options.ranks.Check(std::max(a.num_ranks(), b.num_ranks())));
  if (options.no_comms ||
      (!options.comms && HasMessages(a) != HasMessages(b))) {
    for (ScheduleDiff::Side* side : {&diff.before, &diff.after}) {
      side->messages_dropped = HasMessages(side->schedule);
      side->schedule = WithoutMessages(std::move(side->schedule));
    }
  }
  diff.equal = a == b;
  if (diff.equal) return diff;
  for (int stage = 0; stage < std::min(a.num_stages(), b.num_stages());
       ++stage) {
    if (a.placement[stage] != b.placement[stage])
      diff.relocated_stages.push_back(stage);
  }
  diff.changes = FindChanges(a, b);
  diff.on_other_ranks = std::erase_if(diff.changes, [&](const Change& change) {
    return !options.ranks.Contains(change.place().rank);
  });
  if (diff.before.figures) CostChanges(a, b, diff.after.costs, diff.changes);
  return diff;
}

}  // namespace pipeloom
