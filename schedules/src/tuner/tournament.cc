#include "schedules/src/tuner/tournament.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/row_builder.h"
#include "schedules/src/tuner/annealer.h"
#include "schedules/src/tuner/bound.h"
#include "schedules/src/tuner/list_scheduler.h"

namespace pipeloom::tuner {
namespace {

constexpr int kMostThreads = 1024;
// How often to search again with room for more buffers, and in less memory.
constexpr int kRetries = 4;
constexpr int kSqueezes = 4;

// A start for the search, where no order is known.
Candidate FirstOrder(const Problem& problem) {
  if (std::optional<Candidate> listed = ListSchedule(problem, Rule()))
    return *std::move(listed);
  Order order = SerialOrder(problem);
  const double value = Annealer(problem, order, 0).value();
  return {std::move(order), value};
}

}  // namespace

void ForEachNamed(const TuneOptions& options, const ScheduleSize& size,
                  const Costs& costs, const NamedVisitor& visit) {
  const auto has_stage = [](const std::vector<Action>& row) {
    return std::ranges::any_of(row, IsCompute, &Action::kind);
  };
  const Registry& registry =
      options.registry != nullptr ? *options.registry : Registry::Global();
  std::vector<std::pair<const Generator*, ScheduleSize>> all;
  for (const Generator* generator : registry.List()) {
    all.emplace_back(generator, size);
    if (!generator->takes_group || !costs.has_units ||
        size.stages_per_rank == 1 || size.ranks == 1)
      continue;
    // The smallest groups that keep the ranks busy.
    all.emplace_back(generator, size).second.group = (size.ranks + 1) / 2;
  }
  for (const auto& [generator, wanted] : all) {
    const absl::StatusOr<Schedule> schedule = Generate(*generator, wanted);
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

ScheduleSize SizeOf(const Schedule& schedule) {
  std::vector<int> stages(schedule.num_ranks());
  for (const int rank : schedule.placement) ++stages[rank];
  return {schedule.num_ranks(), schedule.num_microbatches,
          std::ranges::max(stages)};
}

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
  if (!(options.max_host_memory >= 0)) {
    return error("the limit on host memory must be zero or more",
                 options.max_host_memory);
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
        const bool offered =
            Offer(size, stages, schedule.placement, ToOrder(schedule));
        // Otherwise the search starts from all that it has to offer.
        if (!offered || stages.costs.overlap > 0 || stages.costs.has_units ||
            !stages.costs.boundary.is_zero())
          Admit(schedule, stages, timeline);
        named_.push_back(
            {schedule.name, ValueOf(timeline, options.objective),
             timeline.most_memory(), Fits(timeline, options.max_memory),
             std::ranges::any_of(stages.split.stages, &LayerRange::recompute)});
        return is_whole = !budget_.overdue();
      });
  if (is_whole) return;
  const Problem problem = ProblemOf(placements[0], size.microbatches,
                                    stages.costs, options.max_memory);
  if (std::optional<Candidate> listed = ListSchedule(problem, Rule()))
    Offer(size, stages, placements[0], std::move(listed->order));
}

void Tournament::Enter(const ScheduleSize& size, const Stages& stages,
                       const std::vector<int>& placement, Order order) {
  Offer(size, stages, placement, std::move(order));
  if (budget_.expired()) return;
  ForEachNamed(budget_.options(), size, stages.costs,
               [&](const Schedule& schedule, const Timeline& timeline) {
                 if (schedule.placement == placement) {
                   Offer(size, stages, placement, ToOrder(schedule));
                   if (stages.costs.overlap > 0 || stages.costs.has_units)
                     Admit(schedule, stages, timeline);
                 }
                 return !budget_.expired();
               });
}

bool Tournament::Offer(const ScheduleSize& size, const Stages& stages,
                       const std::vector<int>& placement, Order order) {
  const TuneOptions& options = budget_.options();
  const Problem problem =
      ProblemOf(placement, size.microbatches, stages.costs, options.max_memory);
  const bool is_serial = order.empty();
  if (is_serial) order = SerialOrder(problem);
  if (Excess(problem, Peaks(problem, order)) > 0) {
    if (is_serial && entrants_.empty()) AdmitSerial(problem, stages);
    return false;
  }
  buffers_.try_emplace(placement, kLeastBuffers);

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

void Tournament::Admit(const Schedule& schedule, const Stages& stages,
                       const Figures& figures) {
  if (!smallest_ || figures.most_memory() < smallest_->most_memory())
    smallest_ = figures;
  if (!Fits(figures, budget_.options().max_memory)) return;
  buffers_.try_emplace(schedule.placement, kLeastBuffers);
  finalists_.Consider(schedule, stages, figures);
}

void Tournament::AdmitSerial(const Problem& problem, const Stages& stages) {
  const auto peak = [&](bool whole) {
    return std::ranges::max(SerialPeaks(problem, whole));
  };
  const bool whole = peak(true) < peak(false);
  if (smallest_ &&
      peak(whole) >= std::max(smallest_->most_memory(),
                              budget_.options().max_memory * (1 + 1e-9)))
    return;
  Schedule serial = ToSchedule(problem, SerialOrder(problem));
  for (std::vector<Action>& row : serial.rows) {
    if (!whole) break;
    std::erase_if(row, [](const Action& a) {
      return a.kind == ActionKind::kBackwardWeight;
    });
    for (Action& action : row) {
      if (action.kind == ActionKind::kBackwardInput)
        action.kind = ActionKind::kBackward;
    }
  }
  if (const absl::StatusOr<Timeline> timeline = Simulate(serial, stages.costs);
      timeline.ok())
    Admit(serial, stages, *timeline);
}

int Tournament::buffers(const std::vector<int>& placement) const {
  const auto found = buffers_.find(placement);
  return found == buffers_.end() ? kLeastBuffers : found->second;
}

Problem Tournament::ProblemOf(const std::vector<int>& placement,
                              int microbatches, const Costs& costs,
                              double max_memory) const {
  return {placement,
          microbatches,
          costs,
          max_memory,
          budget_.options().objective,
          buffers(placement)};
}

absl::Status Tournament::CheckEntrants() const {
  if (!entrants_.empty() || !finalists_.empty()) return absl::OkStatus();
  return finalists_.WhyNone(smallest_.value());
}

absl::Status Tournament::Collect() {
  std::vector<int> ranking(entrants_.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::stable_sort(ranking, {},
                           [&](int i) { return entrants_[i].best.value; });
  std::vector<Schedule> too_large;
  for (const int index : ranking) {
    const auto& [problem, best] = entrants_[index];
    if (best.value >= finalists_.slowest_winner()) break;
    PIPELOOM_ASSIGN_OR_RETURN(
        Finalist made, MakeFinalist(problem, best.order, stages_[index]));
    finalists_.Consider(made.schedule, made.stages, made.figures);
    if (!Fits(made.figures, budget_.options().max_memory) && too_large.empty())
      too_large.push_back(std::move(made.schedule));
  }
  has_lost_its_best_ = !too_large.empty();
  return has_lost_its_best_ ? MakeRoomFor(too_large[0]) : absl::OkStatus();
}

absl::Status Tournament::MakeRoomFor(const Schedule& schedule) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<int> caps, BufferCaps(schedule));
  int& buffers = buffers_[schedule.placement];
  // Another order will need another number, so this goes only part of the way.
  buffers = std::max(buffers + 1, (buffers + std::ranges::max(caps) + 1) / 2);
  for (Entrant& entrant : entrants_) {
    const Problem& old = entrant.problem;
    if (old.placement != schedule.placement) continue;
    Problem tighter = ProblemOf(old.placement, old.microbatches, old.costs,
                                budget_.options().max_memory);
    if (Excess(tighter, SerialPeaks(tighter)) > 0) continue;
    if (Excess(tighter, Peaks(tighter, entrant.best.order)) > 0)
      entrant.best = FirstOrder(tighter);
    entrant.problem = std::move(tighter);
  }
  return absl::OkStatus();
}

absl::Status Tournament::Play() {
  if (!entrants_.empty()) stop_ = Search(entrants_, budget_);
  return Collect();
}

absl::Status Tournament::Squeeze() {
  const Finalist winner = finalists_.winner();
  const Schedule& schedule = winner.schedule;
  const auto within = [&](double memory) {
    return ProblemOf(schedule.placement, schedule.num_microbatches,
                     winner.stages.costs, memory);
  };
  double high = winner.figures.most_memory();
  double low = std::ranges::max(SerialPeaks(within(high)));
  for (int left = kSqueezes;
       left > 0 && high > low * 1.002 && !budget_.interrupted();) {
    const double middle = (low + high) / 2;
    std::vector<Entrant> one = {{within(middle)}};
    auto& [problem, best] = one[0];
    if (LowerBound(problem) < finalists_.slowest_winner()) {
      budget_.BeginPhase(1.0 / left--);
      if (budget_.expired()) break;
      best = FirstOrder(problem);
      Search(one, budget_);
    }
    if (best.value > finalists_.slowest_winner()) {
      low = middle;
      continue;
    }
    PIPELOOM_ASSIGN_OR_RETURN(const Finalist made,
                              MakeFinalist(problem, best.order, winner.stages));
    finalists_.Consider(made.schedule, made.stages, made.figures);
    high = std::min(middle, made.figures.most_memory());
  }
  return absl::OkStatus();
}

absl::StatusOr<TuneResult> Tournament::Finish() {
  const TuneOptions& options = budget_.options();
  const Costs first = stages_.empty() ? Costs() : stages_[0].costs;
  budget_.BeginPhase(first.has_units || !first.boundary.is_zero() ? 0.5 : 1);
  PIPELOOM_RETURN_IF_ERROR(Play());
  for (int retry = 0; retry < kRetries && has_lost_its_best_; ++retry) {
    budget_.BeginPhase(0.4);
    PIPELOOM_RETURN_IF_ERROR(Play());
  }
  for (int index = 0; finalists_.empty() && index < entrants_.size(); ++index) {
    AdmitSerial(entrants_[index].problem, stages_[index]);
  }
  if (finalists_.empty()) return finalists_.WhyNone(smallest_.value());
  if (first.has_units) PIPELOOM_RETURN_IF_ERROR(Squeeze());

  const auto& [schedule, stages, figures] = finalists_.winner();
  // The search's own bound knows nothing of pairs, and counts on its reserve.
  const bool is_proved =
      stages.costs.overlap == 0 && buffers(schedule.placement) == kLeastBuffers;
  TuneResult result = {.schedule = schedule,
                       .value = ValueOf(figures, options.objective),
                       .peak_memory = figures.most_memory(),
                       .lower_bound = std::numeric_limits<double>::infinity(),
                       .costs = stages.costs,
                       .split = stages.split,
                       .named = named_,
                       .objective = options.objective,
                       .stop = stop_ == TuneResult::Stop::kBound && !is_proved
                                   ? TuneResult::Stop::kConverged
                                   : stop_,
                       .iterations = budget_.iterations_used(),
                       .figures = figures};
  result.schedule.name = "tuned";
  for (const auto& [placement, buffers] : buffers_) {
    if (placement.size() != schedule.placement.size()) continue;
    const Problem problem = ProblemOf(placement, schedule.num_microbatches,
                                      stages.costs, options.max_memory);
    result.lower_bound =
        std::min(result.lower_bound,
                 LowerBound(WithPairsHidden(problem, options.max_memory)));
  }
  std::ranges::stable_sort(result.named, {}, &TuneResult::Named::value);
  return result;
}

}  // namespace pipeloom::tuner
