#include "pipeloom/schedules/building_block.h"

#include <algorithm>
#include <array>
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

// Replays a schedule slot by slot, letting ranks run ahead of their rows.
class GapFiller {
 public:
  explicit GapFiller(const Schedule& schedule)
      : schedule_(schedule),
        done_(schedule.num_stages()),
        ranks_(schedule.num_ranks()) {
    for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
      int held = 0;
      for (const Action& action : schedule.rows[rank]) {
        held += ActivationChange(action);
        limit_ = std::max(limit_, held);
        if (action.kind == ActionKind::kForward) ++ranks_[rank].forwards_left;
      }
      ranks_[rank].row.reserve(schedule.rows[rank].size());
    }
  }

  std::vector<std::vector<Action>> Run() && {
    // Only a rank that ran, or whose neighbour did, can have something new.
    std::vector<int> awake(ranks_.size());
    for (int rank = 0; rank < awake.size(); ++rank) awake[rank] = rank;
    std::vector<Action> running;
    for (int64_t slot = 1; !awake.empty(); ++slot) {
      running.clear();
      for (int rank : awake) {
        if (const auto action = Choose(rank)) running.push_back(*action);
      }
      awake.clear();
      for (const Action& action : running) {
        Finish(action);
        for (int stage : {action.stage - 1, action.stage, action.stage + 1}) {
          if (stage < 0 || stage == schedule_.num_stages()) continue;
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
  struct Rank {
    std::vector<Action> row;
    // The first action of the old row that has not run.
    size_t next = 0;
    int held = 0;
    int forwards_left = 0;
    int64_t woken = 0;
  };

  int Done(ActionKind kind, int stage) const {
    return done_[stage][static_cast<int>(kind)];
  }
  bool HasRun(const Action& action) const {
    return action.microbatch < Done(action.kind, action.stage);
  }

  bool IsReady(const Action& action) const {
    const int stage = action.stage;
    const int microbatch = action.microbatch;
    if (microbatch != Done(action.kind, stage)) return false;
    if (action.kind == ActionKind::kForward) {
      return stage == 0 || HasRun(Action::F(stage - 1, microbatch));
    }
    if (action.kind == ActionKind::kBackwardWeight) {
      return HasRun(Action::I(stage, microbatch));
    }
    return HasRun(stage + 1 == schedule_.num_stages()
                      ? Action::F(stage, microbatch)
                      : Action::I(stage + 1, microbatch));
  }

  std::optional<Action> Choose(int index) {
    Rank& rank = ranks_[index];
    const std::vector<Action>& row = schedule_.rows[index];
    while (rank.next < row.size() && HasRun(row[rank.next])) ++rank.next;
    // Looking a pipeline's depth ahead is enough, and keeps this linear in m.
    const size_t end = std::min(row.size(), rank.next + (6 * done_.size()));
    std::optional<Action> weight;
    int held = rank.held;
    int peak = held;
    for (size_t i = rank.next; i < end; ++i) {
      const Action& action = row[i];
      if (HasRun(action)) continue;
      if (IsReady(action)) {
        if (action.kind == ActionKind::kBackwardWeight &&
            rank.forwards_left == 0) {
          if (!weight) weight = action;
        } else if (action.kind != ActionKind::kForward || peak < limit_) {
          return action;
        }
      }
      held += ActivationChange(action);
      peak = std::max(peak, held);
    }
    return weight;
  }

  void Finish(const Action& action) {
    Rank& rank = ranks_[schedule_.placement[action.stage]];
    ++done_[action.stage][static_cast<int>(action.kind)];
    rank.row.push_back(action);
    rank.held += ActivationChange(action);
    if (action.kind == ActionKind::kForward) --rank.forwards_left;
  }

  const Schedule& schedule_;
  // For each stage, how many of its Fs, Is and Ws have run.
  std::vector<std::array<int, 3>> done_;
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
