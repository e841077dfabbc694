#include "pipeloom/ir/analysis.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "ir/src/analysis/simulation.h"
#include "ir/src/verify/dependency_graph.h"
#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"

namespace pipeloom {
namespace {

using Times = std::vector<std::vector<Interval>>;

// Sums in another order differ by less than this share.
constexpr double kRounding = 1e-9;

const Interval& TimeOf(const Times& times, ActionRef at) {
  return times[at.rank][at.index];
}

// Of the inputs that an action takes from other ranks, the last to arrive.
struct LastInput {
  double arrives() const { return leaves + cause.delay; }

  double leaves = -1;
  Cause cause;
};

LastInput FindLastInput(const ActionIndex& index, const Times& times,
                        const Costs& costs,
                        const std::vector<Moment>& departures, ActionRef at) {
  LastInput last;
  index.stages().ForEachInput(
      index.schedule().at(at), [&](const Message& input) {
        const int node = index.Producer(input);
        if (node == kNone || index.OnRank(node, at.rank)) return;
        const ActionRef producer = index.ref(node);
        LastInput found{TimeOf(times, producer).end,
                        {Cause::Kind::kInput, producer, producer}};
        if (!departures.empty()) {
          const int send = index.Send(input);
          const double leaves = TimeOf(times, index.ref(send)).start;
          if (const Moment moment = departures[send]; leaves > found.leaves) {
            found = {leaves,
                     {moment.is_start ? Cause::Kind::kHeldToStart
                                      : Cause::Kind::kHeldToEnd,
                      index.ref(moment.node), producer}};
          }
        }
        found.cause.delay = costs.Delay(input, index.schedule().placement);
        // At a tie, a real input explains more than the order of messages.
        if (found.leaves >= 0 && (found.arrives() > last.arrives() ||
                                  (found.arrives() == last.arrives() &&
                                   found.cause.kind == Cause::Kind::kInput)))
          last = found;
      });
  return last;
}

Causes TraceCauses(const Schedule& schedule, const ActionIndex* index,
                   const Times& times, const Costs& costs,
                   const std::vector<Moment>& departures) {
  Causes causes(schedule.num_ranks());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    const std::vector<Action>& row = schedule.rows[rank];
    causes[rank].resize(row.size());
    ActionRef previous;
    Interval latest_copy = {-1, -1};
    ActionRef before_copies;
    for (int i = 0; i < row.size(); ++i) {
      if (IsCopy(row[i].kind)) {
        if (times[rank][i].start > latest_copy.end) before_copies = previous;
        latest_copy = times[rank][i];
        causes[rank][i].after = before_copies;
      }
      if (!IsCompute(row[i].kind) || times[rank][i].end < 0) continue;
      const LastInput last =
          index == nullptr
              ? LastInput()
              : FindLastInput(*index, times, costs, departures, {rank, i});
      const bool late =
          last.leaves >= 0 && (previous.rank == kNone ||
                               last.arrives() > TimeOf(times, previous).end);
      causes[rank][i] =
          late ? last.cause
               : Cause{Cause::Kind::kRank, previous, last.cause.input};
      if (const int reload = index ? ReloadFor(*index, row[i]) : kNone;
          reload != kNone && reload < index->node({rank, i}) &&
          index->OnRank(reload, rank) && previous.rank != kNone) {
        const ActionRef at = index->ref(reload);
        const ActionRef after = causes[rank][at.index].after;
        if (after.rank != kNone &&
            TimeOf(times, at).end >
                std::max(last.arrives(), TimeOf(times, previous).end))
          causes[rank][i] = {Cause::Kind::kCopy, after, at};
      }
      previous = {rank, i};
    }
  }
  return causes;
}

std::vector<PathStep> FollowCauses(const Analysis& analysis, ActionRef at) {
  const Times& times = analysis.timeline.rows;
  std::vector<PathStep> path;
  while (at.rank != kNone) {
    const Cause* cause = &analysis.causes[at.rank][at.index];
    PathStep step{at, cause->kind, TimeOf(times, at).start};
    // What only had to start takes none of the path's time.
    while (cause->kind == Cause::Kind::kHeldToStart)
      cause = &analysis.causes[cause->after.rank][cause->after.index];
    at = cause->after;
    if (at.rank != kNone) step.delay -= TimeOf(times, at).end;
    path.push_back(step);
  }
  std::ranges::reverse(path);
  return path;
}

bool HandsActivation(const Schedule& schedule, ActionRef producer,
                     ActionRef consumer, const StageGraph& stages) {
  bool forward = false;
  stages.ForEachOutput(schedule.at(producer), [&](const Message& output) {
    stages.ForEachInput(schedule.at(consumer), [&](const Message& input) {
      forward |= output == input && input.is_forward();
    });
  });
  return forward;
}

void AccountForTime(const ActionIndex& index, const Analysis& analysis,
                    int rank, RankAnalysis& account) {
  const Schedule& schedule = index.schedule();
  const Times& times = analysis.timeline.rows;
  std::optional<double> clock;
  for (int i = 0; i < schedule.rows[rank].size(); ++i) {
    if (!IsCompute(schedule.rows[rank][i].kind)) continue;
    const auto [start, end] = times[rank][i];
    const Cause& cause = analysis.causes[rank][i];
    if (!clock) {
      account.warm_up = start;
    } else if (cause.kind == Cause::Kind::kCopy) {
      account.copies += start - *clock;
    } else if (start - *clock > kRounding * start) {
      const double made =
          std::clamp(TimeOf(times, cause.input).end, *clock, start);
      const double left = cause.kind == Cause::Kind::kInput
                              ? made
                              : std::clamp(start - cause.delay, made, start);
      (HandsActivation(schedule, cause.input, {rank, i}, index.stages())
           ? account.activations
           : account.gradients) += made - *clock;
      account.held += left - made;
      account.transfers += start - left;
    }
    account.busy += end - start;
    clock = end;
  }
  account.drain = analysis.timeline.step - clock.value_or(0);
}

void AccountForMemory(const ActionIndex& index, const Costs& costs,
                      const Timeline& figures, int rank,
                      RankAnalysis& account) {
  const std::vector<Action>& row = index.schedule().rows[rank];
  const double peak = figures.peak_memory[rank];
  if (peak <= 0) return;
  MemoryWalk walk(row, figures.rows[rank], costs,
                  figures.parts[rank].resident());
  int at = 0;
  while (at < row.size() &&
         (!IsCompute(row[at].kind) || walk.Pass(at) < peak * (1 - kRounding)))
    ++at;
  if (at == row.size()) return;
  account.peak = {rank, at};
  const int node = index.node(account.peak);
  // By stage and microbatch: the memory that copies have taken and released.
  std::map<std::pair<int, int>, double> copied;
  for (const CopyPoint& point : CopyPoints(row, figures.rows[rank])) {
    if (point.compute > at) break;
    const Action& copy = row[point.copy];
    copied[{copy.stage, copy.microbatch}] +=
        costs.memory_forward[copy.stage] *
        (point.releases ? -1 : copy.kind == ActionKind::kReload);
  }
  for (int i = 0; i <= at; ++i) {
    ForEachPart(row[i], [&](const Action& part) {
      const int stage = part.stage;
      if (part.kind != ActionKind::kForward) return;
      // The peak's own action counts for what it takes, not what it frees.
      const auto has_run = [&](int other, double change) {
        return other != kNone &&
               (other < node || (other == node && change > 0));
      };
      const double input = costs.memory_input[stage];
      const double weight = costs.memory_weight[stage];
      Activation held{
          stage, part.microbatch, costs.memory_forward[stage],
          has_run(index.BackwardInput(stage, part.microbatch), input)};
      if (const auto moved = copied.find({stage, part.microbatch});
          moved != copied.end())
        held.memory += moved->second;
      if (held.awaits_weight) held.memory += input;
      if (has_run(index.BackwardWeight(stage, part.microbatch), weight)) {
        held.memory += weight;
        held.awaits_weight = false;
      }
      if (std::abs(held.memory) > kRounding * peak)
        account.alive.push_back(held);
    });
  }
  std::ranges::sort(account.alive, {}, [](const Activation& held) {
    return std::pair(held.stage, held.microbatch);
  });
}

// Follows the gap's causes back as far as its start.
void FindHoldUp(const ActionIndex& index, const Analysis& analysis, Gap& gap) {
  const Times& times = analysis.timeline.rows;
  if (gap.cause.kind != Cause::Kind::kInput) return;
  for (ActionRef at = gap.cause.after;
       TimeOf(times, at).start > gap.time.start;) {
    const Cause& cause = analysis.causes[at.rank][at.index];
    if (cause.after.rank == kNone) return;
    double ready = 0;
    ForEachDataDependency(index, index.schedule().at(at), [&](int node) {
      ready = std::max(ready, TimeOf(times, index.ref(node)).end);
    });
    if (cause.kind == Cause::Kind::kRank &&
        ready <= TimeOf(times, cause.after).start) {
      gap.ready = at;
      gap.ahead = cause.after;
      return;
    }
    at = cause.after;
  }
}

}  // namespace

absl::StatusOr<Analysis> Analyze(const Schedule& schedule, const Costs& costs,
                                 Queues queues) {
  PIPELOOM_ASSIGN_OR_RETURN(
      Simulation run, RunSimulation(schedule, costs, queues, /*trace=*/true));
  Analysis analysis{.timeline = std::move(run.timeline)};
  const Times& times = analysis.timeline.rows;
  analysis.causes =
      TraceCauses(schedule, &run.index, times, costs, run.departures);
  analysis.critical_path = FollowCauses(analysis, LastToEnd(schedule, times));
  analysis.ranks.resize(schedule.num_ranks());
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    RankAnalysis& account = analysis.ranks[rank];
    AccountForTime(run.index, analysis, rank, account);
    AccountForMemory(run.index, costs, analysis.timeline, rank, account);
  }
  return analysis;
}

std::vector<Gap> LongestGaps(const Schedule& schedule, const Analysis& analysis,
                             const std::vector<int>& ranks, int count) {
  const auto key = [](const Gap& gap) {
    return std::tuple(static_cast<float>(gap.time.start - gap.time.end),
                      gap.time.start, gap.next);
  };
  std::vector<Gap> gaps;
  for (const int rank : ranks) {
    std::optional<double> clock;
    for (int i = 0; i < schedule.rows[rank].size(); ++i) {
      if (!IsCompute(schedule.rows[rank][i].kind)) continue;
      const auto [start, end] = analysis.timeline.rows[rank][i];
      if (clock && start - *clock > kRounding * start) {
        const Gap gap{{*clock, start}, {rank, i}, analysis.causes[rank][i]};
        gaps.insert(std::ranges::upper_bound(gaps, key(gap), {}, key), gap);
        if (gaps.size() > count) gaps.pop_back();
      }
      clock = end;
    }
  }
  const ActionIndex index(schedule);
  for (Gap& gap : gaps) {
    gap.awaits_activation =
        HandsActivation(schedule, gap.cause.input, gap.next, index.stages());
    FindHoldUp(index, analysis, gap);
  }
  return gaps;
}

Causes FindCauses(const Schedule& schedule, const Times& times,
                  const Costs& costs) {
  const std::optional<ActionIndex> index = TryIndex(schedule);
  return TraceCauses(schedule, index ? &*index : nullptr, times, costs, {});
}

ActionRef LastToEnd(const Schedule& schedule, const Times& times) {
  ActionRef last;
  double end = -1;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    for (int i = static_cast<int>(times[rank].size()) - 1; i >= 0; --i) {
      if (!IsCompute(schedule.rows[rank][i].kind) || times[rank][i].end <= end)
        continue;
      last = {rank, i};
      end = times[rank][i].end;
    }
  }
  return last;
}

}  // namespace pipeloom
