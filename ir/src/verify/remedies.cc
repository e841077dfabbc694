// AddRemedies() of checks.h.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/src/mend/mend.h"
#include "ir/src/verify/checks.h"
#include "pipeloom/ir/moves.h"

namespace pipeloom::verify {
namespace {

constexpr char kRepair[] = "`pipeloom print FILE --repair -o FILE`";
constexpr int kMostAdditions = 8;

// Says where each missing action goes, if that makes the schedule valid.
void PlaceMissing(const Context& context, Queues queues) {
  std::vector<Action> actions;
  actions.reserve(context.missing.size());
  for (const auto& [fault, action] : context.missing) actions.push_back(action);
  if (actions.size() > kMostAdditions) return;
  const std::optional<Schedule> whole =
      AddActions(context.schedule(), actions, queues);
  if (!whole) return;
  std::vector<Diagnostic>& faults = context.errors.kept();
  for (const auto& [fault, action] : context.missing) faults[fault].remedy = "";
  for (const auto& [fault, action] : context.missing) {
    const int rank = whole->placement[action.stage];
    const std::vector<Action>& row = whole->rows[rank];
    const auto at = std::ranges::find(row, action);
    std::string& remedy = faults[fault].remedy;
    absl::StrAppend(
        &remedy, remedy.empty() ? "" : ", and ", "add ", ToString(action),
        " to rank ", rank, "'s row, ",
        at == row.begin() ? "at the start" : "after " + ToString(*(at - 1)));
  }
}

bool Involves(const Diagnostic& fault, ActionRef at) {
  return fault.at == at || std::ranges::count(fault.cycle, at) > 0 ||
         std::ranges::count(fault.notes, at, &Note::at) > 0;
}

// Returns what to say of the faults of order that get no move of their own.
std::string AddMoves(const Context& context, Queues queues) {
  const Schedule& schedule = context.schedule();
  std::vector<Diagnostic>& faults = context.errors.kept();
  const absl::StatusOr<Schedule> mended =
      MendOrder(schedule, {.queues = queues, .quick = true});
  if (absl::IsResourceExhausted(mended.status()))
    return absl::StrCat(kRepair, " mends the order");
  if (!mended.ok()) return "";
  const std::vector<Move> moves = MovesBetween(schedule, *mended);
  for (Diagnostic& fault : faults) {
    const auto own = std::ranges::find_if(
        moves.begin() + 1, moves.end(),
        [&](const Move& move) { return Involves(fault, move.from); });
    fault.remedy = own == moves.end() ? "" : ToString(*own);
  }
  faults.front().remedy = absl::StrCat(
      ToString(moves.front()), "; ", kRepair,
      moves.size() == 1
          ? " does that"
          : absl::StrCat(" makes that move and ", moves.size() - 1, " more"));
  if (std::ranges::all_of(
          moves, [](const Move& move) { return IsMessage(move.action.kind); }))
    faults.front().remedy += ", or --reorder places all messages anew";
  return absl::StrCat(kRepair, " mends this too");
}

}  // namespace

void AddRemedies(const Context& context, Queues queues) {
  std::string rest;
  if (context.missing.empty()) {
    rest = AddMoves(context, queues);
  } else {
    PlaceMissing(context, queues);
  }
  if (rest.empty())
    rest = absl::StrCat("no move alone mends the schedule; ", kRepair,
                        " says why");
  for (Diagnostic& fault : context.errors.kept()) {
    if (fault.remedy.empty()) fault.remedy = rest;
  }
}

}  // namespace pipeloom::verify
