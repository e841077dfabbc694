// Moves of single actions: those that mend a schedule, and those that improve
// one. Each has been tried before it is returned.

#ifndef PIPELOOM_IR_MOVES_H_
#define PIPELOOM_IR_MOVES_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/analysis.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Puts `action` right before, or right after, `anchor` in the same row.
struct Move {
  Action action;
  // Its place before any move.
  ActionRef from;
  bool before = false;
  Action anchor;
  // For a sharding action that the row has several times: which, from 1, when
  // the move's turn comes. Otherwise 0.
  int number = 0;
  int anchor_number = 0;
};

// "move 1RECV_F1 before 1SEND_B0 on rank 1"
std::string ToString(const Move& move);

// The fewest moves, to be made in this order, between two schedules whose rows
// hold the same actions.
std::vector<Move> MovesBetween(const Schedule& before, const Schedule& after);

struct MendOptions {
  Queues queues = Queues::kRank;
  // Of equally few moves, those win that leave the shortest step.
  Costs costs;
  // Search no longer than a few verifications would take.
  bool quick = false;
};

// Makes a schedule valid by as few moves as a bounded search finds. Repair() in
// lowering/repair.h is the way in that never gives up.
//
// Returns FailedPrecondition, with the cause, if no move can mend it. Returns
// ResourceExhausted if the search ends without a result, which needs messages
// in the schedule, or `quick`.
absl::StatusOr<Schedule> MendOrder(const Schedule& schedule,
                                   const MendOptions& options = {});

struct Advice {
  std::optional<Move> move;
  // Then place the messages anew.
  bool reorder = false;
  // What results.
  Figures figures;
};

// Such as "move 0F2 before 0B0 on rank 0: step 15 -> 12 (-20.0%)".
std::string Describe(const Advice& advice, const Figures& now);

// Says whether an edit that gives these figures may be advised.
using Acceptable = std::function<bool(const Figures&)>;

// The best single edit that a bounded search finds to shorten the step, or to
// lower the peak memory of `rank`. `analysis` is of `schedule` at `costs`.
std::optional<Advice> AdviseOnStep(const Schedule& schedule,
                                   const Analysis& analysis, const Costs& costs,
                                   const Acceptable& acceptable = {});
std::optional<Advice> AdviseOnMemory(const Schedule& schedule,
                                     const Analysis& analysis,
                                     const Costs& costs, int rank,
                                     const Acceptable& acceptable = {});

}  // namespace pipeloom

#endif  // PIPELOOM_IR_MOVES_H_
