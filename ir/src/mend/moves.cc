#include "pipeloom/ir/moves.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ir/src/analysis/simulation.h"
#include "ir/src/mend/mend.h"
#include "ir/src/validate/policies.h"
#include "pipeloom/ir/changes.h"
#include "support/strings.h"

namespace pipeloom {

namespace {

std::string NameOf(const Action& action, int number) {
  return absl::StrCat(ToString(action),
                      number == 0 ? "" : absl::StrCat(" (no. ", number, ")"));
}

// Move::number for `row[index]`.
int NumberIn(const std::vector<Action>& row, int index) {
  const Action& action = row[index];
  if (!IsSharding(action.kind) || std::ranges::count(row, action) == 1)
    return 0;
  return static_cast<int>(
      std::count(row.begin(), row.begin() + index + 1, action));
}

// Makes the `changes` of one row in turn. They ascend by their new places, so
// each has a settled action before it, unless it is the row's first.
void AddMoves(std::vector<Action> row, absl::Span<const Change> changes,
              std::vector<Move>& moves) {
  // For each action of `row`, its index in the end.
  std::vector<int> goals(row.size(), kNone);
  std::vector<bool> is_taken(row.size());
  for (const Change& change : changes) {
    goals[change.before.index] = change.after.index;
    is_taken[change.after.index] = true;
  }
  int free = 0;
  for (int& goal : goals) {
    while (goal == kNone && is_taken[free]) ++free;
    if (goal == kNone) goal = free++;
  }
  // Only to number sharding actions must the row be kept up to date.
  const bool numbers = std::ranges::any_of(row, IsSharding, &Action::kind);
  std::vector<int> origins(row.size());
  for (int index = 0; index < row.size(); ++index)
    origins[goals[index]] = index;
  const auto index_of = [&](int goal) {
    if (!numbers) return origins[goal];
    return static_cast<int>(std::ranges::find(goals, goal) - goals.begin());
  };
  for (const Change& change : changes) {
    const int goal = change.after.index, from = index_of(goal);
    int next = goal + 1;
    while (goal == 0 && is_taken[next]) ++next;
    const bool leads =
        goal == 0 || (goal < change.before.index && !is_taken[next]);
    const int anchor = index_of(leads ? next : goal - 1);
    moves.push_back({row[from], change.before, leads, row[anchor],
                     NumberIn(row, from), NumberIn(row, anchor)});
    if (!numbers) continue;
    MoveWithin(row, from, anchor + !leads);
    MoveWithin(goals, from, anchor + !leads);
  }
}

}  // namespace

bool KeepsLossesInOrder(const Schedule& schedule) {
  DiagnosticList errors(1);
  validation::CheckLossOrder(schedule, errors);
  return errors.empty();
}

Move MoveIn(const Schedule& schedule, ActionRef from, int to) {
  const std::vector<Action>& row = schedule.rows[from.rank];
  const bool leads = to < from.index;
  const int anchor = leads ? to : to - 1;
  return {
      row[from.index],      from, leads, row[anchor], NumberIn(row, from.index),
      NumberIn(row, anchor)};
}

std::string ToString(const Move& move) {
  return absl::StrCat("move ", NameOf(move.action, move.number),
                      move.before ? " before " : " after ",
                      NameOf(move.anchor, move.anchor_number), " on rank ",
                      move.from.rank);
}

std::vector<Move> MovesBetween(const Schedule& before, const Schedule& after) {
  std::vector<Move> moves;
  for (int rank = 0; rank < before.num_ranks(); ++rank) {
    if (before.rows[rank] == after.rows[rank]) continue;
    const auto row_of = [&](const Schedule& schedule) {
      return Schedule{.rows = {schedule.rows[rank]}};
    };
    std::vector<Change> changes = FindChanges(row_of(before), row_of(after));
    for (Change& change : changes) change.before.rank = rank;
    AddMoves(before.rows[rank], changes, moves);
  }
  return moves;
}

std::string Describe(const Advice& advice, const Figures& now) {
  std::string text = advice.move ? ToString(*advice.move) : "";
  if (advice.reorder) {
    absl::StrAppend(&text, advice.move ? ", and " : "",
                    "place the messages anew with `pipeloom print --reorder`");
  }
  return absl::StrCat(text, ": step ", StepTrend(now, advice.figures),
                      ", peak memory ", MemoryTrend(now, advice.figures));
}

}  // namespace pipeloom
