#include "schedules/src/tuner/tournament.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/tuner/annealer.h"
#include "schedules/src/tuner/list_scheduler.h"

namespace pipeloom::tuner {
namespace {

constexpr int kMostThreads = 1024;

// Calls `visit` on each registered schedule of this size that the tuner can
// start from, and on its timeline, until it returns false.
template <typename Visitor>
void ForEachNamed(const TuneOptions& options, const ScheduleSize& size,
                  const Costs& costs, Visitor visit) {
  const auto has_stage = [](const std::vector<Action>& row) {
    return std::ranges::any_of(row, IsCompute, &Action::kind);
  };
  const Registry& registry =
      options.registry != nullptr ? *options.registry : Registry::Global();
  for (const Generator* generator : registry.List()) {
    const absl::StatusOr<Schedule> schedule = Generate(*generator, size);
    if (!schedule.ok() || !HasBackward(*schedule) || !schedule->skips.empty() ||
        schedule->num_ranks() != size.ranks ||
        schedule->num_microbatches != size.microbatches ||
        schedule->num_stages() != size.ranks * size.stages_per_rank ||
        !std::ranges::all_of(schedule->rows, has_stage)) {
      continue;
    }
    const absl::StatusOr<Timeline> timeline = Simulate(*schedule, costs);
    if (timeline.ok() && !visit(*schedule, *timeline)) return;
  }
}

// Joins an I and the W after it into a B, which is cheaper to run, wherever the
// gradient would have waited that long for its consumer anyway.
absl::Status JoinBackwards(Schedule& schedule, const Costs& costs) {
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline timeline, Simulate(schedule, costs));
  std::vector<std::vector<double>> input_starts(schedule.num_stages());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      if (action.kind != ActionKind::kBackwardInput) continue;
      input_starts[action.stage].push_back(timeline.rows[rank][i].start);
    }
  }
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    std::vector<Action> row;
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      const Action& action = schedule.rows[rank][i];
      const int stage = action.stage;
      const bool joins = action.kind == ActionKind::kBackwardWeight &&
                         row.back() == Action::I(stage, action.microbatch) &&
                         (stage == 0 || schedule.placement[stage - 1] == rank ||
                          timeline.rows[rank][i].end + costs.comm <=
                              input_starts[stage - 1][action.microbatch]);
      if (joins) {
        row.back().kind = ActionKind::kBackward;
      } else {
        row.push_back(action);
      }
    }
    schedule.rows[rank] = std::move(row);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRequest(const ScheduleSize& size,
                          const TuneOptions& options) {
  PIPELOOM_RETURN_IF_ERROR(CheckSize(size));
  const auto error = [](const char* rule, auto value) {
    return absl::InvalidArgumentError(absl::StrCat(rule, ", not ", value));
  };
  if (size.stages_per_rank > kMostStagesPerRank) {
    return error("the tuner takes at most 64 stages per rank",
                 size.stages_per_rank);
  }
  if (!(options.max_memory >= 0)) {
    return error("the memory limit must be zero or more", options.max_memory);
  }
  if (const double seconds = options.seconds.value_or(0);
      !std::isfinite(seconds) || seconds < 0) {
    return error("the seconds must be finite, and zero or more", seconds);
  }
  if (options.iterations.value_or(0) < 0) {
    return error("the iterations must be zero or more", *options.iterations);
  }
  if (options.threads < 0 || options.threads > kMostThreads) {
    return error("the threads must be from 0 to 1024", options.threads);
  }
  return absl::OkStatus();
}

std::vector<std::vector<int>> UsualPlacements(const ScheduleSize& size) {
  std::vector<std::vector<int>> placements = {
      PlaceStages(Placement::kV, size), PlaceStages(Placement::kLoop, size)};
  if (placements.front() == placements.back()) placements.pop_back();
  return placements;
}

void Tournament::EnterBaseline(const ScheduleSize& size, const Stages& stages) {
  const TuneOptions& options = budget_.options();
  const std::vector<std::vector<int>> placements = UsualPlacements(size);
  for (const std::vector<int>& placement : placements)
    Offer(size, stages, placement, {});
  bool is_whole = true;
  ForEachNamed(
      options, size, stages.costs,
      [&](const Schedule& schedule, const Timeline& timeline) {
        const bool fits =
            Offer(size, stages, schedule.placement, ToOrder(schedule));
        named_.push_back({schedule.name, ValueOf(timeline, options.objective),
                          std::ranges::max(timeline.peak_memory), fits});
        return is_whole = !budget_.overdue();
      });
  if (is_whole) return;
  const Problem problem(placements[0], size.microbatches, stages.costs,
                        options.max_memory, options.objective);
  if (std::optional<Candidate> listed = ListSchedule(problem, Rule()))
    Offer(size, stages, placements[0], std::move(listed->order));
}

void Tournament::Enter(const ScheduleSize& size, const Stages& stages,
                       const std::vector<int>& placement, Order order) {
  Offer(size, stages, placement, std::move(order));
  if (budget_.expired()) return;
  ForEachNamed(budget_.options(), size, stages.costs,
               [&](const Schedule& schedule, const Timeline&) {
                 if (schedule.placement == placement) {
                   Offer(size, stages, placement, ToOrder(schedule));
                 }
                 return !budget_.expired();
               });
}

bool Tournament::Offer(const ScheduleSize& size, const Stages& stages,
                       const std::vector<int>& placement, Order order) {
  const TuneOptions& options = budget_.options();
  const Problem problem(placement, size.microbatches, stages.costs,
                        options.max_memory, options.objective);
  if (order.empty()) order = SerialOrder(problem);
  const std::vector<double> peaks = Peaks(problem, order);
  least_memory_ = std::min(least_memory_, std::ranges::max(peaks));
  if (Excess(problem, peaks) > 0) return false;

  int index = 0;
  while (index < entrants_.size() &&
         (entrants_[index].problem.placement != placement ||
          stages_[index].split != stages.split)) {
    ++index;
  }
  if (index == entrants_.size()) {
    entrants_.push_back({problem});
    stages_.push_back(stages);
  }
  const double value = Annealer(problem, order, 0).value();
  Candidate& best = entrants_[index].best;
  if (value < best.value) best = {std::move(order), value};
  budget_.Report(0, value);
  return true;
}

absl::Status Tournament::CheckEntrants() const {
  if (!entrants_.empty()) return absl::OkStatus();
  // With digits enough that the figure, given back as the limit, fits.
  return absl::ResourceExhaustedError(absl::StrFormat(
      "no schedule fits in a memory of %.14g; the least that would do is %.14g",
      budget_.options().max_memory, least_memory_));
}

absl::StatusOr<TuneResult> Tournament::Result() const {
  const auto winner = std::ranges::min_element(
      entrants_, {}, [](const Entrant& entrant) { return entrant.best.value; });
  const Stages& stages = stages_[winner - entrants_.begin()];
  TuneResult result = {
      .schedule = ToSchedule(winner->problem, winner->best.order),
      .costs = stages.costs,
      .split = stages.split,
      .named = named_,
      .objective = budget_.options().objective,
      .stop = stop_,
      .iterations = budget_.iterations_used()};
  result.schedule.name = "tuned";
  PIPELOOM_RETURN_IF_ERROR(JoinBackwards(result.schedule, stages.costs));
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline timeline,
                            Simulate(result.schedule, stages.costs));
  result.value = ValueOf(timeline, result.objective);
  result.peak_memory = std::ranges::max(timeline.peak_memory);
  std::ranges::stable_sort(result.named, {}, &TuneResult::Named::value);
  return result;
}

}  // namespace pipeloom::tuner
