#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/action_text.h"
#include "ir/src/verify/checks.h"

namespace pipeloom::verify {
namespace {

class ActionChecker {
 public:
  ActionChecker(Context& context, const Action& action, ActionRef at, int node)
      : context_(context),
        schedule_(context.schedule()),
        action_(action),
        at_(at),
        node_(node) {}

  void Run() {
    if (!IsWellFormed(action_)) {
      Fail(DiagnosticCode::kSyntax,
           "is of no known kind, or sets a field that its kind does not have",
           "make actions with Action's named constructors");
      return;
    }
    ForEachPart(action_, [&](const Action& part) {
      if (!failed_) CheckNumbers(part);
      if (!failed_ && IsMessage(part.kind)) CheckEdge();
      if (!failed_) CheckRepeat(part);
    });
  }

 private:
  void Fail(DiagnosticCode code, const std::string& complaint,
            std::string remedy, int other = kNone) {
    failed_ = true;
    context_.suspect[node_] = true;
    context_.errors.Add([&] {
      Diagnostic fault{.code = code,
                       .message = ToString(action_) + " " + complaint,
                       .at = at_,
                       .remedy = std::move(remedy)};
      if (other != kNone) fault.notes.push_back(context_.Here(other));
      return fault;
    });
  }

  void CheckNumbers(const Action& part) {
    if (part.stage < 0 || part.stage >= schedule_.num_stages()) {
      Fail(DiagnosticCode::kPlacement,
           absl::StrFormat("names stage %d, but the stages are 0 to %d",
                           part.stage, schedule_.num_stages() - 1),
           "correct the number, or add the stage to the placement");
    } else if (!IsSharding(part.kind) &&
               (part.microbatch < 0 ||
                part.microbatch >= schedule_.num_microbatches)) {
      Fail(DiagnosticCode::kSyntax,
           absl::StrFormat(
               "names microbatch %d, but the microbatches are 0 to %d",
               part.microbatch, schedule_.num_microbatches - 1),
           "correct the number, or the schedule's count of microbatches");
    } else if (const int home = schedule_.placement[part.stage];
               home != at_.rank) {
      const int witness = context_.index.Forward(part.stage, 0);
      const bool placed = home != kNone;
      Fail(DiagnosticCode::kPlacement,
           absl::StrFormat("is on rank %d, but stage %d lives on %s", at_.rank,
                           part.stage,
                           placed ? absl::StrCat("rank ", home) : "no rank"),
           placed ? absl::StrFormat("a stage has one rank: move this to rank "
                                    "%d's row, or correct its stage",
                                    home)
                  : "give the stage a rank in the placement",
           placed && context_.index.OnRank(witness, home) ? witness : kNone);
    }
  }

  void CheckEdge() {
    const Message message = action_.message();
    const bool send = IsSend(action_.kind);
    const bool is_edge = context_.index.stages().EdgeIndex(
                             message.source, message.destination) != kNone;
    if (!is_edge || action_ != (send ? Action::Send : Action::Recv)(message)) {
      const bool gradients = action_.kind == ActionKind::kSendBackward ||
                             action_.kind == ActionKind::kRecvBackward;
      const bool exists = action_.other_stage >= 0 &&
                          action_.other_stage < schedule_.num_stages();
      Fail(DiagnosticCode::kUnmatchedMessage,
           absl::StrFormat("has no other end: stage %d %s no %s %s %s",
                           action_.stage, send ? "sends" : "receives",
                           gradients ? "gradients" : "activations",
                           send ? "to" : "from",
                           exists ? absl::StrCat("stage ", action_.other_stage)
                                  : "beyond the pipeline's end"),
           "remove it");
    } else if (schedule_.placement[action_.other_stage] == at_.rank) {
      // Its other end has the same fault, which is reported once.
      const int other_end = context_.index.OtherEnd(action_);
      if (other_end != kNone && other_end < node_) {
        failed_ = true;
        context_.suspect[node_] = true;
        return;
      }
      Fail(DiagnosticCode::kUnmatchedMessage,
           absl::StrFormat("has no peer: stages %d and %d are both on rank %d",
                           message.source, message.destination, at_.rank),
           "stages of one rank hand tensors over directly; remove both the "
           "send and the receive",
           other_end);
    }
  }

  // The first node that does any of `part`'s work.
  int FirstToDo(const Action& part) const {
    const ActionIndex& index = context_.index;
    if (IsSharding(part.kind)) return node_;
    if (IsSend(part.kind)) return index.Send(part.message());
    if (IsRecv(part.kind)) return index.Recv(part.message());
    if (part.kind == ActionKind::kOffload)
      return index.Offload(part.stage, part.microbatch);
    if (part.kind == ActionKind::kReload)
      return index.Reload(part.stage, part.microbatch);
    if (part.kind == ActionKind::kForward)
      return index.Forward(part.stage, part.microbatch);
    const int input = index.BackwardInput(part.stage, part.microbatch);
    const int weight = index.BackwardWeight(part.stage, part.microbatch);
    if (part.kind == ActionKind::kBackwardInput) return input;
    if (part.kind == ActionKind::kBackwardWeight) return weight;
    return input != node_ ? input : weight;
  }

  void CheckRepeat(const Action& part) {
    const int first = FirstToDo(part);
    if (first == node_) return;
    // Later checks rely on the index finding every node that is not suspect.
    context_.suspect[node_] = true;
    // A copy on another rank has been reported as misplaced.
    if (!context_.index.OnRank(first, at_.rank)) return;
    context_.suspect[first] = true;
    bool same_kind = false;
    ForEachPart(context_.index.action(first),
                [&](const Action& earlier) { same_kind |= earlier == part; });
    Fail(DiagnosticCode::kDuplicateAction,
         context_.index.action(first) == action_
             ? "appears twice"
             : "repeats work of " + context_.Name(first),
         same_kind ? "remove one of the two, or correct its numbers"
                   : "a backward is either one B, or an I and then a W",
         first);
  }

  Context& context_;
  const Schedule& schedule_;
  const Action& action_;
  const ActionRef at_;
  const int node_;
  bool failed_ = false;
};

void CheckEveryRankHasAStage(Context& context) {
  const Schedule& schedule = context.schedule();
  std::vector<bool> has_stage(schedule.num_ranks());
  for (int rank : schedule.placement) {
    if (rank != kNone) has_stage[rank] = true;
  }
  for (int rank = 0; rank < schedule.num_ranks(); ++rank) {
    if (has_stage[rank]) continue;
    // Whatever the row holds is misplaced for this one reason.
    const int size = static_cast<int>(schedule.rows[rank].size());
    for (int index = 0; index < size; ++index)
      context.suspect[context.index.node({rank, index})] = true;
    context.errors.Add([&] {
      return Diagnostic{
          .code = DiagnosticCode::kPlacement,
          .message = absl::StrFormat(
              "rank %d has no stage of its own%s", rank,
              size == 0 ? "" : ": its row names only other ranks' stages"),
          .at = {rank, size == 0 ? kNone : 0},
          .remedy =
              "a stage lives in one row; remove this row, or correct its "
              "stage numbers"};
    });
  }
}

}  // namespace

void CheckActions(Context& context) {
  CheckEveryRankHasAStage(context);
  context.index.ForEachAction(
      [&](const Action& action, ActionRef at, int node) {
        if (context.suspect[node]) return;
        if (context.Skips(action)) {
          context.suspect[node] = true;
        } else {
          ActionChecker(context, action, at, node).Run();
        }
      });
}

}  // namespace pipeloom::verify
