#include "pipeloom/schedules/tune.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "pipeloom/ir/layout.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "schedules/src/tuner/bound.h"
#include "schedules/src/tuner/offload_search.h"
#include "schedules/src/tuner/partition.h"
#include "schedules/src/tuner/tournament.h"

namespace pipeloom {
namespace tuner {
namespace {

constexpr int kMostChosenStagesPerRank = 4;

bool MayOffload(const TuneOptions& options) {
  return options.offload && !std::isinf(options.max_memory);
}

// One search for a split, on one thread.
struct Proposal {
  PartitionRequest request;
  Refined found;
};

// Runs `search` on each proposal, sharing out the phase's time, then enters
// what they found.
template <typename Search>
void EnterSplits(Tournament& tournament, const LayerCosts& layers,
                 std::vector<Proposal> proposals, bool timed, Search search) {
  Budget& budget = tournament.budget();
  const int count = static_cast<int>(proposals.size());
  const int waves = (count + budget.threads() - 1) / budget.threads();
  const double seconds = budget.seconds_left() / waves;
  budget.ForEach(count, [&](int index) {
    Proposal& proposal = proposals[index];
    proposal.request.should_stop = [&, end = budget.seconds_used() + seconds] {
      return timed && (budget.interrupted() || budget.seconds_used() > end);
    };
    search(proposal);
    budget.Report(proposal.found.iterations, proposal.found.best.value);
  });
  for (const Proposal& proposal : proposals)
    budget.Spend(proposal.found.iterations);
  // The phase is spent, but the named schedules are still worth trying.
  budget.BeginPhase(1);
  for (auto& [request, found] : proposals) {
    const LayerSplit& split = found.split;
    if (split.stages.empty() ||
        (timed && budget.seconds_left() <= 0 && budget.overdue() &&
         !tournament.entrants().empty()))
      continue;
    const int ranks = std::ranges::max(request.placement) + 1;
    tournament.Enter({ranks, request.microbatches, split.num_stages() / ranks},
                     {StageCosts(layers, split), split}, request.placement,
                     std::move(found.best.order));
  }
}

// Enters splits that look good by their bounds, for every size and placement.
void ProposeSplits(Tournament& tournament, const LayerCosts& layers,
                   const std::vector<ScheduleSize>& sizes) {
  const TuneOptions& options = tournament.budget().options();
  const auto proposals = [&](std::initializer_list<double> shares,
                             uint64_t seed) {
    std::vector<Proposal> list;
    for (double share : shares) {
      for (const ScheduleSize& size : sizes) {
        for (const std::vector<int>& placement : UsualPlacements(size)) {
          list.push_back(
              {{placement, size.microbatches, share * options.max_memory,
                options.objective, seed + list.size()}});
        }
      }
    }
    return list;
  };
  // Bounds are hopeful where memory is tight, so some splits plan for less.
  EnterSplits(tournament, layers, proposals({1, 0.75}, options.seed),
              /*timed=*/true, [&](Proposal& proposal) {
                proposal.found.split = FastestSplit(layers, proposal.request);
              });
  if (!tournament.entrants().empty()) return;
  // This depends on no option, so the least memory that it reports does fit.
  EnterSplits(tournament, layers, proposals({1}, /*seed=*/0), /*timed=*/false,
              [&](Proposal& proposal) {
                proposal.found.split = SmallestSplit(layers, proposal.request);
              });
}

// Enters better splits for the two placements that lead.
void RefineSplits(Tournament& tournament, const LayerCosts& layers) {
  const std::vector<Entrant>& entrants = tournament.entrants();
  if (entrants.empty()) return;
  std::vector<int> ranking(entrants.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::stable_sort(ranking, {},
                           [&](int i) { return entrants[i].best.value; });
  const int first = ranking.front();
  const auto second = std::ranges::find_if(ranking, [&](int i) {
    return entrants[i].problem.placement != entrants[first].problem.placement &&
           entrants[i].best.value < 1.05 * entrants[first].best.value;
  });

  Budget& budget = tournament.budget();
  const TuneOptions& options = budget.options();
  std::vector<Proposal> proposals;
  for (int lane = 0; lane < budget.lanes(); ++lane) {
    const int index =
        lane % 4 == 3 && second != ranking.end() ? *second : first;
    const Entrant& entrant = entrants[index];
    // Some start afresh, since a polished order favours the split that it has.
    proposals.push_back(
        {{entrant.problem.placement, entrant.problem.microbatches,
          options.max_memory, options.objective, options.seed + lane,
          tournament.buffers(entrant.problem.placement)},
         {tournament.stages(index).split,
          lane % 4 == 1 ? Candidate() : entrant.best}});
  }
  const int64_t iterations = budget.iterations_left() / budget.lanes();
  EnterSplits(tournament, layers, std::move(proposals), /*timed=*/true,
              [&](Proposal& proposal) {
                Refined& found = proposal.found;
                found = RefineSplit(layers, proposal.request, found.split,
                                    found.best.order, iterations);
              });
}

}  // namespace
}  // namespace tuner

absl::StatusOr<TuneResult> Tune(ScheduleSize size, const Costs& costs,
                                const TuneOptions& options) {
  if (size.stages_per_rank == 0) size.stages_per_rank = 1;
  PIPELOOM_RETURN_IF_ERROR(tuner::CheckRequest(size, options));
  PIPELOOM_RETURN_IF_ERROR(
      CheckCosts(costs, size.ranks * size.stages_per_rank));
  if (tuner::MayOffload(options)) {
    return tuner::TuneOffloading(options, [&](const TuneOptions& plain) {
      return Tune(size, costs, plain);
    });
  }
  tuner::Tournament tournament(options);
  tournament.EnterBaseline(size, {costs});
  PIPELOOM_RETURN_IF_ERROR(tournament.CheckEntrants());
  return tournament.Finish();
}

absl::StatusOr<TuneResult> TuneFrom(const Schedule& start, const Costs& costs,
                                    TuneOptions options) {
  if (const absl::Status valid = Verify(WithoutMessages(start)); !valid.ok())
    return absl::FailedPreconditionError(valid.message());
  if (!HasBackward(start) || !start.skips.empty()) {
    return absl::InvalidArgumentError(
        "the tuner takes neither a forward-only schedule nor skip connections");
  }
  const ScheduleSize size = tuner::SizeOf(start);
  PIPELOOM_RETURN_IF_ERROR(tuner::CheckRequest(size, options));
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline given, Simulate(start, costs));
  if (std::isinf(options.max_memory)) options.max_memory = given.most_memory();
  Schedule own = start;
  for (std::vector<Action>& row : own.rows)
    std::erase_if(row, [](const Action& a) { return !IsCompute(a.kind); });
  PIPELOOM_ASSIGN_OR_RETURN(const Timeline compute, Simulate(own, costs));

  const auto search =
      [&](const TuneOptions& plain) -> absl::StatusOr<TuneResult> {
    tuner::Tournament tournament(plain);
    tournament.Admit(own, {costs}, compute);
    tournament.Enter(size, {costs}, start.placement, tuner::ToOrder(own));
    if (tournament.entrants().empty())
      tournament.Enter(size, {costs}, start.placement);
    PIPELOOM_RETURN_IF_ERROR(tournament.CheckEntrants());
    return tournament.Finish();
  };
  PIPELOOM_ASSIGN_OR_RETURN(TuneResult result,
                            options.offload || HasCopies(start)
                                ? tuner::TuneOffloading(options, search, &start)
                                : search(options));
  result.has_start = true;
  result.named = {{start.name, tuner::ValueOf(given, options.objective),
                   given.most_memory(),
                   tuner::Fits(given, options.max_memory)}};
  return result;
}

std::optional<double> BoundOnStep(const Schedule& schedule, const Costs& costs,
                                  double max_memory) {
  if (!HasBackward(schedule) ||
      tuner::SizeOf(schedule).stages_per_rank > tuner::kMostStagesPerRank)
    return std::nullopt;
  if (HasCopies(schedule)) max_memory = std::numeric_limits<double>::infinity();
  // Skip connections only add waits.
  return LowerBound(WithPairsHidden(
      tuner::Problem(schedule.placement, schedule.num_microbatches, costs,
                     max_memory, Objective::kStep),
      max_memory));
}

absl::StatusOr<TuneResult> TuneLayers(const ScheduleSize& size,
                                      const LayerCosts& layers,
                                      const TuneOptions& options) {
  const bool choose_v = size.stages_per_rank == 0;
  ScheduleSize next = {size.ranks, size.microbatches,
                       choose_v ? 1 : size.stages_per_rank};
  PIPELOOM_RETURN_IF_ERROR(tuner::CheckRequest(next, options));
  PIPELOOM_RETURN_IF_ERROR(CheckLayerCosts(layers));
  const auto num_stages = [&] { return next.ranks * next.stages_per_rank; };
  if (num_stages() > layers.num_layers) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d layers are too few for %d stages",
                        layers.num_layers, num_stages()));
  }
  if (tuner::MayOffload(options)) {
    return tuner::TuneOffloading(options, [&](const TuneOptions& plain) {
      return TuneLayers(size, layers, plain);
    });
  }
  tuner::Tournament tournament(options);
  std::vector<ScheduleSize> sizes;
  do {
    sizes.push_back(next);
    LayerSplit even = UsualSplit(layers, num_stages());
    tournament.EnterBaseline(next, {StageCosts(layers, even), even});
    if (layers.knows_checkpoints() && !tournament.budget().overdue()) {
      for (LayerRange& range : even.stages) range.recompute = true;
      tournament.EnterBaseline(next, {StageCosts(layers, even), even});
    }
    ++next.stages_per_rank;
  } while (choose_v &&
           (tournament.entrants().empty() || !tournament.budget().overdue()) &&
           next.stages_per_rank <= tuner::kMostChosenStagesPerRank &&
           num_stages() <= layers.num_layers && CheckSize(next).ok());

  tuner::Budget& budget = tournament.budget();
  budget.BeginPhase(0.2);
  tuner::ProposeSplits(tournament, layers, sizes);
  PIPELOOM_RETURN_IF_ERROR(tournament.CheckEntrants());
  budget.BeginPhase(0.25);
  PIPELOOM_RETURN_IF_ERROR(tournament.Play());
  budget.BeginPhase(layers.costs.has_units ? 0.45 : 0.6);
  tuner::RefineSplits(tournament, layers);
  PIPELOOM_ASSIGN_OR_RETURN(TuneResult result, tournament.Finish());
  result.lower_bound =
      tuner::LayersLowerBound(layers, size.ranks, size.microbatches);
  result.layout = LayoutOf(result.split, layers, result.schedule);
  return result;
}

}  // namespace pipeloom
