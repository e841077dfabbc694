// MendSharding() of mend.h.
//
// A stage's UNSHARDs are all alike, and so are its RESHARDs. So a move takes
// one away where it repeats the last, and puts it where one is lacking.

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "ir/src/mend/mend.h"

namespace pipeloom {
namespace {

// Each is an index in the stage's row.
struct StageSurvey {
  std::vector<int> repeated_unshards, repeated_reshards;
  // Compute that finds the stage sharded, each with the RESHARD before it.
  std::vector<std::pair<int, int>> sharded_uses;
  int last_unshard = kNone, last_reshard = kNone;
  int last_use = kNone, last_weight = kNone, reduction = kNone;
  bool unsharded = false;

  void Meet(ActionKind kind, int index) {
    if (kind == ActionKind::kUnshard) {
      if (std::exchange(unsharded, true)) repeated_unshards.push_back(index);
      last_unshard = index;
    } else if (kind == ActionKind::kReshard) {
      if (std::exchange(unsharded, false)) {
        last_reshard = index;
      } else {
        repeated_reshards.push_back(index);
      }
    } else if (kind == ActionKind::kReduceGrad) {
      reduction = index;
    } else if (IsCompute(kind)) {
      if (!std::exchange(unsharded, true))
        sharded_uses.emplace_back(index, last_reshard);
      last_use = index;
      if (kind == ActionKind::kBackward || kind == ActionKind::kBackwardWeight)
        last_weight = index;
    }
  }
};

class RowEdits {
 public:
  explicit RowEdits(const std::vector<Action>& row)
      : row_(row), taken_(row.size()) {}

  void Mend(int stage, StageSurvey survey) {
    stage_ = stage;
    if (survey.reduction != kNone && survey.reduction < survey.last_weight) {
      taken_[survey.reduction] = true;
      Put(ActionKind::kReduceGrad, survey.last_weight + 1);
      misplaced.push_back(survey.last_weight);
    }
    if (survey.last_unshard == kNone) return;
    std::vector<int>& unshards = survey.repeated_unshards;
    std::vector<std::pair<int, int>>& uses = survey.sharded_uses;
    for (const auto& [use, reshard] : uses) misplaced.push_back(use);
    const int end =
        std::max({survey.last_use, survey.last_unshard, survey.reduction}) + 1;
    // With 1, the stage ends unsharded and must not; with -1, the reverse.
    auto surplus = std::ssize(survey.repeated_reshards) + std::ssize(uses) -
                   std::ssize(unshards);
    for (const int reshard : survey.repeated_reshards) {
      taken_[reshard] = true;
      Put(ActionKind::kReshard, surplus > 0 ? end : unshards.back());
      if (surplus > 0) {
        --surplus;
      } else {
        unshards.pop_back();
      }
    }
    if (surplus > 0 && uses.back().second != kNone) {
      taken_[uses.back().second] = true;
      Put(ActionKind::kReshard, end);
      uses.pop_back();
    } else if (surplus > 0) {
      taken_[survey.last_unshard] = true;
      if (survey.last_use > survey.last_unshard) {
        taken_[survey.last_reshard] = true;
        Put(ActionKind::kReshard, end);
      }
    }
    for (const int unshard : unshards) taken_[unshard] = true;
    for (const auto& [use, reshard] : uses) Put(ActionKind::kUnshard, use);
    if (surplus < 0) Put(ActionKind::kUnshard, static_cast<int>(row_.size()));
  }

  int moves() const { return static_cast<int>(added_.size()); }

  std::vector<Action> Result() const {
    std::vector<Action> row;
    auto next = added_.begin();
    for (int index = 0; index <= row_.size(); ++index) {
      for (; next != added_.end() && next->first == index; ++next)
        row.push_back(next->second);
      if (index < row_.size() && !taken_[index]) row.push_back(row_[index]);
    }
    return row;
  }

  std::vector<int> misplaced;

 private:
  void Put(ActionKind kind, int before) {
    added_.emplace(before, Action::Sharding(kind, stage_));
  }

  const std::vector<Action>& row_;
  int stage_ = 0;
  std::vector<bool> taken_;
  std::multimap<int, Action> added_;
};

}  // namespace

int MendSharding(Schedule& schedule, std::vector<ActionRef>* misplaced) {
  int moves = 0;
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    std::vector<Action>& row = schedule.rows[rank];
    if (std::ranges::none_of(row, IsSharding, &Action::kind)) continue;
    std::map<int, StageSurvey> stages;
    for (int index = 0; index < row.size(); ++index)
      ForEachPart(row[index], [&](const Action& part) {
        stages[part.stage].Meet(part.kind, index);
      });
    RowEdits edits(row);
    for (auto& [stage, survey] : stages) edits.Mend(stage, std::move(survey));
    for (const int index : edits.misplaced) {
      if (misplaced != nullptr) misplaced->push_back({rank, index});
    }
    moves += edits.moves();
    row = edits.Result();
  }
  return moves;
}

}  // namespace pipeloom
