#include "schedules/src/patterns/building_block.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <set>
#include <utility>

namespace pipeloom {
namespace {

// An activation is held from its F to its W.
int ActivationChange(const Action& action) {
  return static_cast<int>(action.kind == ActionKind::kForward) -
         static_cast<int>(action.kind == ActionKind::kBackwardWeight);
}

// The activations that a rank has yet to take and free, in the order of its
// row. A segment tree.
class PendingChanges {
 public:
  explicit PendingChanges(const std::vector<Action>& row)
      : leaves_(std::bit_ceil(row.size())), nodes_(2 * leaves_) {
    for (size_t i = 0; i < row.size(); ++i) {
      const int change = ActivationChange(row[i]);
      nodes_[leaves_ + i] = {change, std::max(0, change)};
    }
    for (size_t i = leaves_ - 1; i > 0; --i) Update(i);
  }

  int Peak() const { return nodes_[1].peak; }

  // The most that the changes before `position` ever add up to.
  int PeakBefore(size_t position) const {
    Node before;
    for (size_t i = leaves_ + position; i > 1; i /= 2) {
      if (i % 2 == 1) before = Join(nodes_[i - 1], before);
    }
    return before.peak;
  }

  void Remove(size_t position) {
    nodes_[leaves_ + position] = {};
    for (size_t i = (leaves_ + position) / 2; i > 0; i /= 2) Update(i);
  }

 private:
  struct Node {
    int sum = 0;
    int peak = 0;
  };

  static Node Join(const Node& a, const Node& b) {
    return {a.sum + b.sum, std::max(a.peak, a.sum + b.peak)};
  }
  void Update(size_t i) {
    nodes_[i] = Join(nodes_[2 * i], nodes_[(2 * i) + 1]);
  }

  size_t leaves_;
  std::vector<Node> nodes_;
};

// Replays a schedule slot by slot, letting ranks run ahead of their rows.
class GapFiller {
 public:
  explicit GapFiller(const Schedule& schedule)
      : schedule_(schedule), queues_(schedule.num_stages()) {
    for (const std::vector<Action>& row : schedule.rows) {
      Rank& rank = ranks_.emplace_back(Rank{.pending = PendingChanges(row)});
      rank.row.reserve(row.size());
      limit_ = std::max(limit_, rank.pending.Peak());
      for (int i = 0; i < row.size(); ++i) {
        QueueOf(row[i]).positions.push_back(i);
        if (row[i].kind == ActionKind::kForward) ++rank.forwards_left;
      }
    }
  }

  std::vector<std::vector<Action>> Run() && {
    // Only a rank that ran, or whose neighbour did, can have something new.
    std::vector<int> awake = {schedule_.placement.front()};
    Offer(0);
    std::vector<ActionRef> running;
    for (int64_t slot = 1; !awake.empty(); ++slot) {
      running.clear();
      for (int rank : awake) {
        if (const int index = Choose(rank); index != kNone) {
          running.push_back({rank, index});
        }
      }
      awake.clear();
      for (const ActionRef& ref : running) {
        Finish(ref);
        const int own = schedule_.at(ref).stage;
        for (int stage : {own - 1, own, own + 1}) {
          if (stage < 0 || stage == schedule_.num_stages()) continue;
          Offer(stage);
          const int rank = schedule_.placement[stage];
          if (std::exchange(ranks_[rank].woken, slot) != slot) {
            awake.push_back(rank);
          }
        }
      }
    }
    std::vector<std::vector<Action>> rows;
    rows.reserve(ranks_.size());
    for (Rank& rank : ranks_) rows.push_back(std::move(rank.row));
    return rows;
  }

 private:
  // Where one stage's Fs, Is or Ws stand in the old row, and how many have run.
  struct Queue {
    std::vector<int> positions;
    int done = 0;
  };

  struct Rank {
    PendingChanges pending;
    // The places of its Fs, Is and Ws that could run now.
    std::array<std::set<int>, 3> ready;
    std::vector<Action> row;
    int held = 0;
    int forwards_left = 0;
    int64_t woken = 0;
  };

  Queue& QueueOf(const Action& action) {
    return queues_[action.stage][static_cast<int>(action.kind)];
  }

  bool IsReady(const Action& action) {
    const int stage = action.stage;
    const auto has_run = [&](const Action& input) {
      return action.microbatch < QueueOf(input).done;
    };
    if (action.kind == ActionKind::kForward) {
      return stage == 0 || has_run(Action::F(stage - 1, 0));
    }
    if (action.kind == ActionKind::kBackwardWeight) {
      return has_run(Action::I(stage, 0));
    }
    return has_run(stage + 1 == schedule_.num_stages()
                       ? Action::F(stage, 0)
                       : Action::I(stage + 1, 0));
  }

  void Offer(int stage) {
    const int rank = schedule_.placement[stage];
    for (int kind = 0; kind < 3; ++kind) {
      const Queue& queue = queues_[stage][kind];
      if (queue.done == queue.positions.size()) continue;
      const int position = queue.positions[queue.done];
      if (IsReady(schedule_.rows[rank][position]))
        ranks_[rank].ready[kind].insert(position);
    }
  }

  // The place in the old row of the action to run now, or kNone.
  int Choose(int index) {
    const Rank& rank = ranks_[index];
    // Whether it yields to all others, then its place.
    std::optional<std::pair<bool, int>> best;
    for (const std::set<int>& ready : rank.ready) {
      if (ready.empty()) continue;
      // If the first forward has no room, no later one has.
      const int position = *ready.begin();
      const Action& action = schedule_.rows[index][position];
      const std::pair priority(
          action.kind == ActionKind::kBackwardWeight && rank.forwards_left == 0,
          position);
      if (best && *best < priority) continue;
      if (action.kind != ActionKind::kForward ||
          rank.held + rank.pending.PeakBefore(position) < limit_) {
        best = priority;
      }
    }
    return best ? best->second : kNone;
  }

  void Finish(const ActionRef& ref) {
    const Action& action = schedule_.at(ref);
    Rank& rank = ranks_[ref.rank];
    ++QueueOf(action).done;
    rank.ready[static_cast<int>(action.kind)].erase(ref.index);
    rank.row.push_back(action);
    if (action.kind == ActionKind::kBackwardInput) return;
    rank.pending.Remove(ref.index);
    rank.held += ActivationChange(action);
    if (action.kind == ActionKind::kForward) --rank.forwards_left;
  }

  const Schedule& schedule_;
  std::vector<std::array<Queue, 3>> queues_;
  std::vector<Rank> ranks_;
  int limit_ = 0;
};

}  // namespace

void PlaceWeights(BuildingBlock& block) {
  std::vector<std::set<int64_t>> taken(block.ranks);
  std::vector<BuildingBlock::Entry> inputs;
  for (const BuildingBlock::Entry& entry : block.entries) {
    taken[block.placement[entry.action.stage]].insert(entry.slot %
                                                      block.period);
    if (entry.action.kind == ActionKind::kBackwardInput)
      inputs.push_back(entry);
  }
  std::ranges::stable_sort(inputs, {}, &BuildingBlock::Entry::slot);
  for (const auto& [input, start] : inputs) {
    std::set<int64_t>& slots = taken[block.placement[input.stage]];
    int64_t slot = start + 1;
    while (!slots.insert(slot % block.period).second) ++slot;
    block.entries.push_back({Action::W(input.stage, 0), slot});
  }
}

Schedule Repeat(const BuildingBlock& block, int microbatches) {
  std::vector<std::vector<BuildingBlock::Entry>> timetables(block.ranks);
  for (const BuildingBlock::Entry& entry : block.entries) {
    timetables[block.placement[entry.action.stage]].push_back(entry);
  }
  Schedule schedule = {.num_microbatches = microbatches,
                       .placement = block.placement};
  std::vector<BuildingBlock::Entry> repeats;
  for (const std::vector<BuildingBlock::Entry>& timetable : timetables) {
    repeats.clear();
    for (BuildingBlock::Entry entry : timetable) {
      for (; entry.action.microbatch < microbatches;
           ++entry.action.microbatch) {
        repeats.push_back(entry);
        entry.slot += block.period;
      }
    }
    std::ranges::stable_sort(repeats, {}, &BuildingBlock::Entry::slot);
    std::vector<Action>& row = schedule.rows.emplace_back();
    row.reserve(repeats.size());
    for (const BuildingBlock::Entry& entry : repeats)
      row.push_back(entry.action);
  }
  return schedule;
}

Schedule FillGaps(Schedule schedule) {
  schedule.rows = GapFiller(schedule).Run();
  return schedule;
}

}  // namespace pipeloom
