// The verifier's checks, in the order that they run. Not a public interface.

#ifndef PIPELOOM_IR_SRC_VERIFY_CHECKS_H_
#define PIPELOOM_IR_SRC_VERIFY_CHECKS_H_

#include <string>
#include <utility>
#include <vector>

#include "ir/src/verify/dependency_graph.h"
#include "pipeloom/ir/action_index.h"
#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom::verify {

// Checks the sizes, the placement and the skips. Returns whether an
// ActionIndex can be built, at a size in proportion to the schedule's.
bool CheckShape(const Schedule& schedule, DiagnosticList& errors);

struct Context {
  const ActionIndex& index;
  DiagnosticList& errors;
  // Leave messages and sharding actions unchecked.
  bool compute_only = false;
  // The nodes that a reported fault involves. Later checks pass over them, so
  // that one fault is reported once, and may trust the others' numbers.
  std::vector<bool> suspect;
  // The actions that are missing, each with its fault's index in `errors`.
  std::vector<std::pair<int, Action>> missing;

  const Schedule& schedule() const { return index.schedule(); }
  bool sound(int node) const { return node != kNone && !suspect[node]; }
  bool Skips(const Action& action) const {
    return compute_only && !IsCompute(action.kind) && !IsCopy(action.kind);
  }
  std::string Name(int node) const { return ToString(index.action(node)); }
  // Such as "0F1 is here".
  Note Here(int node) const {
    return {Name(node) + " is here", index.ref(node)};
  }
};

// Each action alone: its numbers, its rank, and whether it repeats another.
void CheckActions(Context& context);
// Every stage does every microbatch, every message has both ends, and every
// copy its way back.
void CheckComplete(Context& context);
// Within each row, every action comes after those that it needs.
void CheckOrder(Context& context);
void CheckSharding(Context& context);
// Every send meets its own receive. Returns whether that holds.
bool CheckMatching(Context& context, Queues queues);
// Reports the shortest wait cycle in each of `knots`.
void ReportDeadlocks(Context& context, const DependencyGraph& graph,
                     const std::vector<std::vector<int>>& knots);

// Gives the faults of order, and the missing actions, the remedies that it has
// seen to work.
void AddRemedies(const Context& context, Queues queues);

}  // namespace pipeloom::verify

#endif  // PIPELOOM_IR_SRC_VERIFY_CHECKS_H_
