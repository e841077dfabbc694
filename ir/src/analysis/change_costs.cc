// CostChanges() of changes.h.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "ir/src/analysis/simulation.h"
#include "pipeloom/ir/analysis.h"
#include "pipeloom/ir/changes.h"

namespace pipeloom {
namespace {

// The most actions to simulate, over all changes.
constexpr int64_t kUndoEffort = 2'500'000;

// Makes the backward in `action`, which may be a pair, one of `kind`.
void SetBackward(Action& action, ActionKind kind) {
  (action.kind == ActionKind::kOverlap ? action.other_kind : action.kind) =
      kind;
}

// Returns false for a change that cannot be told from those around it.
bool Undo(const Change& change, std::vector<Action>& row) {
  const Action& action = change.action;
  const auto at = row.begin() + std::max(change.after.index, 0);
  const bool same_rank = change.before.rank == change.after.rank;
  switch (change.kind) {
    case ChangeKind::kMoved:
      if (!same_rank || *at != action) return false;
      MoveWithin(row, change.after.index, change.home);
      return true;
    case ChangeKind::kSplit:
      if (change.weight.rank != change.after.rank) return false;
      SetBackward(*at, ActionKind::kBackward);
      row.erase(row.begin() + change.weight.index);
      return true;
    case ChangeKind::kFused:
      if (!same_rank || change.home == kNone) return false;
      SetBackward(*at, ActionKind::kBackwardInput);
      row.insert(
          row.begin() +
              std::clamp<int>(change.home, change.after.index + 1, row.size()),
          Action::W(action.stage, action.microbatch));
      return true;
    case ChangeKind::kPaired: {
      // The halves go back to the order that they had.
      const bool backward_first = change.backward_leads;
      *at = backward_first ? action.forward_half() : action.backward_half();
      row.insert(
          at, backward_first ? action.backward_half() : action.forward_half());
      return true;
    }
    case ChangeKind::kUnpaired: {
      const auto backward = std::ranges::find(row, action.backward_half());
      if (!same_rank || backward == row.end() || *at != action.forward_half())
        return false;
      *std::min(at, backward) = action;
      row.erase(std::max(at, backward));
      return true;
    }
    case ChangeKind::kAdded:
      if (!IsSharding(action.kind)) return false;
      row.erase(at);
      return true;
    case ChangeKind::kRemoved:
      if (!IsSharding(action.kind) || change.home == kNone) return false;
      row.insert(row.begin() + change.home, action);
      return true;
  }
  return false;
}

// Sums in another order differ in their last bits.
double Difference(double now, double undone) {
  return std::abs(now - undone) > 1e-9 * std::abs(now) ? now - undone : 0;
}

class Coster {
 public:
  Coster(Schedule after, const Costs& costs, Figures figures)
      : trial_(std::move(after)),
        costs_(costs),
        whole_(std::move(figures)),
        has_messages_(HasMessages(trial_)) {}

  ChangeCost CostOf(const Change& change) {
    ChangeCost cost{ChangeCost::State::kTied};
    const int rank = change.place().rank;
    if (rank >= trial_.num_ranks()) return cost;
    if (has_messages_ && !compute_) {
      compute_ = Simulate(WithoutMessages(trial_), costs_).value_or(Timeline());
    }
    std::vector<Action> row = trial_.rows[rank];
    if (Undo(change, trial_.rows[rank])) {
      const absl::StatusOr<Simulation> undone = RunSimulation(trial_, costs_);
      if (undone.ok() &&
          (undone->times_messages || !IsMessage(change.action.kind))) {
        // Compute that has left its messages behind is compared without any.
        const Figures& now =
            compute_ && !undone->times_messages ? *compute_ : whole_;
        cost = {ChangeCost::State::kKnown,
                Difference(now.step, undone->timeline.step),
                Difference(now.most_memory(), undone->timeline.most_memory())};
      }
    }
    trial_.rows[rank] = std::move(row);
    return cost;
  }

 private:
  Schedule trial_;
  const Costs& costs_;
  Figures whole_;
  bool has_messages_;
  std::optional<Figures> compute_;
};

}  // namespace

void CostChanges(const Schedule& before, const Schedule& after,
                 const Costs& costs, std::vector<Change>& changes) {
  if (changes.empty() || before.placement != after.placement ||
      before.num_microbatches != after.num_microbatches)
    return;
  const int64_t affordable =
      std::max<int64_t>(kUndoEffort / (CountActions(after) + 100), 1);
  // A few trials say nothing of thousands of changes.
  if (changes.size() > 100 * affordable) return;
  absl::StatusOr<Analysis> analysis = Analyze(after, costs);
  if (!analysis.ok()) return;
  std::vector<ActionRef> path;
  for (const PathStep& step : analysis->critical_path) path.push_back(step.at);
  std::ranges::sort(path);
  std::vector<int> turns(changes.size());
  std::iota(turns.begin(), turns.end(), 0);
  std::ranges::stable_partition(turns, [&](int i) {
    return std::ranges::binary_search(path, changes[i].after);
  });
  turns.resize(std::min<int64_t>(turns.size(), affordable));
  Coster coster(after, costs, analysis->timeline);
  for (const int i : turns) changes[i].cost = coster.CostOf(changes[i]);
  turns.resize(std::min<int64_t>(turns.size(), affordable - std::ssize(turns)));
  const absl::StatusOr<Timeline> was = changes.size() > 1 && !turns.empty()
                                           ? Simulate(before, costs)
                                           : absl::CancelledError();
  if (was.ok() && Difference(analysis->timeline.step, was->step) > 0) {
    Coster reverse(before, costs, *was);
    for (const int i : turns) {
      Change& change = changes[i];
      if (change.kind != ChangeKind::kMoved || change.cost.step != 0) continue;
      const ChangeCost back = reverse.CostOf({ChangeKind::kMoved,
                                              change.action,
                                              change.after,
                                              change.before,
                                              {},
                                              change.goal});
      change.cost.step_by_itself = std::max(0.0, -back.step);
    }
  }
  std::ranges::stable_sort(changes, std::greater(), [](const Change& change) {
    return std::tuple(change.cost.step, change.cost.step_by_itself,
                      change.cost.memory);
  });
}

}  // namespace pipeloom
