#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/verify/checks.h"

namespace pipeloom::verify {
namespace {

// Reports `node` if it stands before `needed`, which is on the same rank.
void Require(Context& context, int node, int needed) {
  if (needed < node || !context.sound(needed) || !context.sound(node)) return;
  context.suspect[node] = true;
  context.suspect[needed] = true;
  context.errors.Add([&] {
    const std::string name = context.Name(node), other = context.Name(needed);
    if (needed == node) {
      return Diagnostic{
          .code = DiagnosticCode::kOrder,
          .message = name +
                     " needs its own result: a pair waits for the "
                     "inputs of both halves before either runs",
          .at = context.index.ref(node),
          .remedy = "write the two halves as separate actions"};
    }
    const bool is_offloaded =
        context.index.action(needed).kind == ActionKind::kReload;
    return Diagnostic{
        .code = DiagnosticCode::kOrder,
        .message = absl::StrFormat(
            "%s needs %s%s, which comes later in the row", name,
            is_offloaded ? "its offloaded activations back from " : "", other),
        .at = context.index.ref(node),
        .notes = {context.Here(needed)}};
  });
}

// What the sharding check knows of a stage, part of the way along its row.
struct StageState {
  bool managed = false;  // it has an UNSHARD or a RESHARD somewhere
  bool unsharded = false;
  bool excused = false;  // compute has been reported since `last_change`
  int last_change = kNone;
  int reduce = kNone;
  int last_weight = kNone;
};

void ReportSharding(Context& context, DiagnosticCode code, int node,
                    const char* complaint, int other, std::string remedy) {
  context.errors.Add([&] {
    Diagnostic fault{.code = code,
                     .message = context.Name(node) + " " + complaint,
                     .at = context.index.ref(node),
                     .remedy = std::move(remedy)};
    if (other != kNone) fault.notes.push_back(context.Here(other));
    return fault;
  });
}

void FollowSharding(Context& context, const Action& part, int node,
                    StageState& state) {
  if (part.kind == ActionKind::kReduceGrad) {
    if (state.reduce != kNone) {
      ReportSharding(context, DiagnosticCode::kDuplicateAction, node,
                     "appears twice", state.reduce,
                     "keep only the one after the stage's last W or B");
    }
    state.reduce = node;
  } else if (IsSharding(part.kind)) {
    const bool unshard = part.kind == ActionKind::kUnshard;
    if (unshard == state.unsharded && !state.excused) {
      ReportSharding(context,
                     state.last_change == kNone
                         ? DiagnosticCode::kOrder
                         : DiagnosticCode::kDuplicateAction,
                     node,
                     unshard ? "finds its stage unsharded already"
                             : "finds its stage sharded already",
                     state.last_change,
                     "UNSHARD and RESHARD take turns, starting with UNSHARD");
    }
    state.unsharded = unshard;
    state.excused = false;
    state.last_change = node;
  } else if (IsCompute(part.kind)) {
    if (part.kind == ActionKind::kBackward ||
        part.kind == ActionKind::kBackwardWeight) {
      state.last_weight = node;
    }
    if (!state.managed || state.unsharded || state.excused) return;
    state.excused = true;
    ReportSharding(context, DiagnosticCode::kOrder, node,
                   "computes on a stage whose weights are sharded",
                   state.last_change, "");
  }
}

}  // namespace

void CheckOrder(Context& context) {
  const ActionIndex& index = context.index;
  const bool messages = index.has_messages() && !context.compute_only;
  index.ForEachAction([&](const Action& action, ActionRef at, int node) {
    if (context.suspect[node]) return;
    const auto require = [&](int needed) {
      if (index.OnRank(needed, at.rank)) Require(context, node, needed);
    };
    if (IsSend(action.kind)) require(index.Producer(action.message()));
    if (!IsCompute(action.kind) && !IsCopy(action.kind)) return;
    ForEachDataDependency(index, action, require);
    if (!messages) return;
    index.stages().ForEachInput(
        action, [&](const Message& input) { require(index.Recv(input)); });
  });
}

void CheckSharding(Context& context) {
  std::vector<StageState> states(context.schedule().num_stages());
  bool any = false;
  context.index.ForEachAction([&](const Action& action, ActionRef, int node) {
    if (!IsSharding(action.kind) || context.suspect[node]) return;
    any = true;
    states[action.stage].managed |= action.kind != ActionKind::kReduceGrad;
  });
  if (!any) return;
  context.index.ForEachAction([&](const Action& action, ActionRef, int node) {
    if (context.suspect[node]) return;
    ForEachPart(action, [&](const Action& part) {
      FollowSharding(context, part, node, states[part.stage]);
    });
  });
  const bool backward = HasBackward(context.schedule());
  for (const StageState& state : states) {
    if (state.reduce == kNone) continue;
    if (!backward) {
      ReportSharding(context, DiagnosticCode::kOrder, state.reduce,
                     "has no gradient to reduce: there is no backward", kNone,
                     "remove it");
    } else if (state.reduce < state.last_weight) {
      ReportSharding(context, DiagnosticCode::kOrder, state.reduce,
                     "comes before its stage's last weight gradient, which "
                     "would never be reduced",
                     state.last_weight, "");
    }
  }
}

}  // namespace pipeloom::verify
