// AdviseOnStep() and AdviseOnMemory() of moves.h.
//
// Both move compute with the messages left out, since those follow it. Each
// proposes moves with a guess at their gain, and simulates the most promising.

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "ir/src/analysis/simulation.h"
#include "ir/src/mend/mend.h"
#include "ir/src/verify/dependency_graph.h"
#include "pipeloom/ir/copies.h"
#include "pipeloom/ir/moves.h"
#include "pipeloom/ir/verifier.h"

namespace pipeloom {
namespace {

// The most actions to simulate, over all proposals.
constexpr int64_t kAdviceEffort = 1'000'000;
// How many places to propose for one action.
constexpr int kPlacesTried = 6;

// Puts the action at `from` before what is now at index `to` of its row.
struct Proposal {
  double gain;
  ActionRef from;
  int to;
};

bool Below(double value, double other) { return value < other * (1 - 1e-9); }

int64_t AffordableTrials(const Schedule& schedule) {
  return kAdviceEffort / (CountActions(schedule) + 100);
}

// Returns the proposal whose figures have the lowest `score`, of those that
// `help`.
template <typename Helps, typename Score>
std::optional<Advice> TryProposals(const Schedule& compute, const Costs& costs,
                                   std::vector<Proposal> proposals,
                                   const Acceptable& acceptable, Helps helps,
                                   Score score) {
  std::ranges::stable_sort(proposals, std::greater(), &Proposal::gain);
  proposals.resize(
      std::min<int64_t>(proposals.size(), AffordableTrials(compute)));
  std::optional<Advice> best;
  Schedule trial = compute;
  for (const auto& [gain, from, to] : proposals) {
    const std::vector<Action>& row = compute.rows[from.rank];
    MoveWithin(trial.rows[from.rank], from.index, to);
    const absl::StatusOr<Timeline> timeline = Simulate(trial, costs);
    if (timeline.ok() && helps(*timeline) &&
        (!best || score(*timeline) < score(best->figures)) &&
        FindFaults(trial, {.advise = false}).errors.empty() &&
        (KeepsLossesInOrder(trial) || !KeepsLossesInOrder(compute)) &&
        (!acceptable || acceptable(*timeline))) {
      best = {MoveIn(compute, from, to), false, *timeline};
    }
    trial.rows[from.rank] = row;
  }
  return best;
}

// Only a move out of a stretch that the critical path spends on one rank, or
// to one of its ends, can shorten that path.
class StepProposer {
 public:
  StepProposer(const Schedule& compute, const Analysis& analysis,
               const Costs& costs)
      : index_(compute), times_(analysis.timeline.rows), costs_(costs) {}

  void AddStretch(ActionRef first, ActionRef last, std::vector<Proposal>& all) {
    const int rank = first.rank;
    const std::vector<Action>& row = index_.schedule().rows[rank];
    const std::vector<Interval>& times = times_[rank];
    const auto free_from = [&](int i) { return i == 0 ? 0 : times[i - 1].end; };
    // The last goes as early as it is of use.
    const Needs needs = NeedsOf(last);
    int to = last.index;
    while (to > needs.after && free_from(to) > needs.ready) --to;
    for (int i = to; i < std::min(to + kPlacesTried, last.index); ++i) {
      if (!IsCompute(row[i].kind)) continue;
      all.push_back(
          {times[last.index].start - std::max(needs.ready, free_from(i)), last,
           i});
    }
    // What is ready fills the wait for the first, or the first steps back.
    const double wait = times[first.index].start - free_from(first.index);
    const int end = std::min<int>(row.size(), first.index + 1 + kReachTried);
    bool can_step_back = true;
    for (int i = first.index + 1; i < end && wait > 0; ++i) {
      if (!IsCompute(row[i].kind)) continue;
      const Needs other = NeedsOf({rank, i});
      can_step_back &= other.after != first.index + 1;
      if (can_step_back) {
        all.push_back({std::min(wait, times[i].end - times[first.index].end),
                       first, i + 1});
      }
      if (i > first.index + 1 && other.after <= first.index &&
          other.ready < times[first.index].start) {
        all.push_back({std::min(wait, times[i].end - times[i].start),
                       {rank, i},
                       first.index});
      }
    }
    // What the last does not need can wait until that has gone on.
    for (int i = last.index - 1;
         i >= std::max(first.index, last.index - kReachTried); --i) {
      if (!IsCompute(row[i].kind) || i + 1 == needs.after ||
          (i < last.index - kPlacesTried &&
           row[i].kind != ActionKind::kBackwardWeight))
        continue;
      const double gain = times[i].end - times[i].start;
      int gap = last.index + 1;
      all.push_back({gain, {rank, i}, gap});
      while (gap < std::min<int>(row.size(), last.index + kReachTried) &&
             times[gap].start <= free_from(gap))
        ++gap;
      if (gap > last.index + 1) all.push_back({gain, {rank, i}, gap});
    }
  }

 private:
  static constexpr int kReachTried = 32;

  struct Needs {
    // When its inputs from other ranks are there.
    double ready = 0;
    // The least index in its row that follows all those from its own.
    int after = 0;
  };

  Needs NeedsOf(ActionRef at) const {
    Needs needs;
    ForEachDataDependency(index_, index_.schedule().at(at), [&](int node) {
      const auto [rank, index] = index_.ref(node);
      if (rank == at.rank) needs.after = std::max(needs.after, index + 1);
    });
    index_.stages().ForEachInput(
        index_.schedule().at(at), [&](const Message& input) {
          const auto [rank, index] = index_.ref(index_.Producer(input));
          if (rank == at.rank) return;
          needs.ready =
              std::max(needs.ready,
                       times_[rank][index].end +
                           costs_.Delay(input, index_.schedule().placement));
        });
    return needs;
  }

  ActionIndex index_;
  const std::vector<std::vector<Interval>>& times_;
  const Costs& costs_;
};

// Calls `advise(compute, its analysis)`, and fits the result to `schedule`.
template <typename Advise>
std::optional<Advice> OnCompute(const Schedule& schedule,
                                const Analysis& analysis, const Costs& costs,
                                Advise advise) {
  if (AffordableTrials(schedule) == 0) return std::nullopt;
  if (!HasMessages(schedule)) return advise(schedule, analysis);
  const Schedule compute = WithoutMessages(schedule);
  const absl::StatusOr<Analysis> own = Analyze(compute, costs);
  std::optional<Advice> advice =
      own.ok() ? advise(compute, *own) : std::nullopt;
  if (!advice) return advice;
  advice->reorder = true;
  if (advice->move) {
    ActionRef& from = advice->move->from;
    const std::vector<Action>& row = schedule.rows[from.rank];
    from.index = std::ranges::find(row, advice->move->action) - row.begin();
  }
  return advice;
}

}  // namespace

std::optional<Advice> AdviseOnStep(const Schedule& schedule,
                                   const Analysis& analysis, const Costs& costs,
                                   const Acceptable& acceptable) {
  const auto advise = [&](const Schedule& compute, const Analysis& own) {
    if (Below(own.timeline.step, analysis.timeline.step))
      return std::optional(Advice{.figures = own.timeline});
    StepProposer proposer(compute, own, costs);
    std::vector<Proposal> proposals;
    const std::vector<PathStep>& path = own.critical_path;
    for (size_t first = 0, last = 0; first < path.size(); first = ++last) {
      while (last + 1 < path.size() && path[last + 1].via == Cause::Kind::kRank)
        ++last;
      proposer.AddStretch(path[first].at, path[last].at, proposals);
    }
    return TryProposals(
        compute, costs, std::move(proposals), acceptable,
        [&](const Figures& f) { return Below(f.step, own.timeline.step); },
        [](const Figures& f) {
          return std::pair(static_cast<float>(f.step), f.most_memory());
        });
  };
  return OnCompute(schedule, analysis, costs, advise);
}

std::optional<Advice> AdviseOnMemory(const Schedule& schedule,
                                     const Analysis& analysis,
                                     const Costs& costs, int rank,
                                     const Acceptable& acceptable) {
  const double peak = analysis.timeline.peak_memory[rank];
  if (analysis.ranks[rank].peak.rank == kNone) return std::nullopt;
  const auto advise = [&](const Schedule& compute, const Analysis& own) {
    const std::vector<Action>& row = compute.rows[rank];
    const int size = static_cast<int>(row.size());
    // To lower the peak, a move must cross every action that reaches it.
    std::vector<double> changes;
    int first = size, last = 0;
    MemoryWalk walk(row, own.timeline.rows[rank], costs,
                    analysis.timeline.parts[rank].resident());
    const double& level = walk.level;
    for (int i = 0; i < size; ++i) {
      const double was = level;
      if (!Below(walk.Pass(i), peak)) {
        if (level > was || first == size) last = i;
        first = std::min(first, i);
      }
      changes.push_back(level - was);
    }
    if (first == size) return std::optional<Advice>();
    const ActionIndex index(compute);
    std::vector<Proposal> proposals;
    for (int i = last + 1; i < size; ++i) {
      bool ready = changes[i] < 0;
      ForEachDataDependency(index, row[i], [&](int node) {
        ready &= !index.OnRank(node, rank) || node < index.node({rank, first});
      });
      for (int back = 0; ready && back < std::min(first + 1, kPlacesTried);
           ++back)
        proposals.push_back({-1.0 * back, {rank, i}, first - back});
    }
    for (int i = first; i >= 0 && i > first - (4 * kPlacesTried); --i) {
      for (int to = last + 2;
           changes[i] > 0 && to <= std::min(size, last + 1 + kPlacesTried);
           ++to)
        proposals.push_back({1.0 * (i - first + last + 2 - to), {rank, i}, to});
    }
    return TryProposals(
        compute, costs, std::move(proposals), acceptable,
        [&](const Figures& f) { return Below(f.peak_memory[rank], peak); },
        [&](const Figures& f) {
          return std::pair(static_cast<float>(f.peak_memory[rank]), f.step);
        });
  };
  return OnCompute(schedule, analysis, costs, advise);
}

}  // namespace pipeloom
