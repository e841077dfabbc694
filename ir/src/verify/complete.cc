// Finds what a schedule lacks. One mistyped number can open thousands of gaps,
// so gaps with a common cause become one diagnostic.

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/src/verify/checks.h"

namespace pipeloom::verify {
namespace {

// Up to this many gaps in one stage or edge get a diagnostic each.
constexpr int kListedGaps = 3;

// How much compute one stage or one microbatch has.
struct Usage {
  int parts = 0;
  int first_node = kNone;
  // It has next to nothing, and has been reported as a whole.
  bool stray = false;
};

class CompletenessChecker {
 public:
  explicit CompletenessChecker(Context& context)
      : context_(context),
        index_(context.index),
        schedule_(context.schedule()),
        backward_(HasBackward(schedule_)),
        stages_(schedule_.num_stages()),
        microbatches_(schedule_.num_microbatches) {}

  void Run() {
    CountUsage();
    ReportStrays(stages_, "stage", "stages");
    ReportStrays(microbatches_, "microbatch", "microbatches");
    for (int stage = 0; stage < schedule_.num_stages(); ++stage) {
      if (stages_[stage].stray) continue;
      CheckStage(stage);
      if (index_.has_copies()) CheckCopies(stage);
    }
    if (context_.compute_only || !index_.has_messages()) return;
    for (int stage = 0; stage < schedule_.num_stages(); ++stage) {
      for (int next : index_.stages().consumers(stage)) {
        if (schedule_.placement[stage] == schedule_.placement[next] ||
            stages_[stage].stray || stages_[next].stray) {
          continue;
        }
        CheckEdge(stage, next);
        CheckEdge(next, stage);
      }
    }
  }

 private:
  void CountUsage() {
    index_.ForEachAction([&](const Action& action, ActionRef, int node) {
      if (context_.Skips(action)) return;
      ForEachPart(action, [&](const Action& part) {
        const auto count = [&](std::vector<Usage>& usages, int number) {
          if (number < 0 || number >= usages.size()) return;
          usages[number].parts += IsCompute(part.kind);
          if (usages[number].first_node == kNone)
            usages[number].first_node = node;
        };
        count(stages_, part.stage);
        count(microbatches_, part.microbatch);
      });
    });
  }

  // Reports each run of stages, or of microbatches, that have no compute or
  // under a quarter of the fullest one's. A complete one has at least two
  // thirds of that.
  void ReportStrays(std::vector<Usage>& usages, const char* one,
                    const char* many) {
    const int64_t most = std::ranges::max(usages, {}, &Usage::parts).parts;
    for (Usage& usage : usages)
      usage.stray = usage.parts == 0 || 4 * int64_t{usage.parts} < most;
    for (int first = 0, end = 0; first < usages.size(); first = end) {
      end = first + 1;
      if (!usages[first].stray) continue;
      while (end < usages.size() && usages[end].stray) ++end;
      int parts = 0, witness = kNone;
      for (int number = first; number < end; ++number) {
        parts += usages[number].parts;
        if (witness == kNone) witness = usages[number].first_node;
      }
      if (witness == kNone && end < usages.size())
        witness = usages[end].first_node;
      context_.errors.Add([&] {
        return Diagnostic{
            .code = DiagnosticCode::kMissingAction,
            .message = absl::StrCat(
                end - first == 1
                    ? absl::StrFormat("%s %d has", one, first)
                    : absl::StrFormat("%s %d to %d have", many, first, end - 1),
                parts == 0 ? " no compute"
                           : absl::StrFormat(
                                 " only %d compute action(s), where another "
                                 "%s has %d",
                                 parts, one, most)),
            .at = witness == kNone ? ActionRef{} : index_.ref(witness),
            .remedy = absl::StrFormat(
                "%s count from 0 without gaps; correct a mistyped number, or "
                "add the missing actions",
                many)};
      });
    }
    if (std::ranges::none_of(usages, &Usage::stray)) return;
    index_.ForEachAction([&](const Action& action, ActionRef, int node) {
      if (context_.suspect[node]) return;
      ForEachPart(action, [&](const Action& part) {
        const int number = &usages == &stages_ ? part.stage : part.microbatch;
        if (number != kNone && usages[number].stray)
          context_.suspect[node] = true;
      });
    });
  }

  // Calls `describe(microbatch)` for each gap, or else for the first of many.
  template <typename HasGap, typename Describe>
  void ReportGaps(const std::string& subject, HasGap&& has_gap,
                  Describe&& describe) {
    std::vector<int> gaps;
    for (int microbatch = 0; microbatch < microbatches_.size(); ++microbatch) {
      if (!microbatches_[microbatch].stray && has_gap(microbatch))
        gaps.push_back(microbatch);
    }
    if (gaps.size() <= kListedGaps) {
      for (int gap : gaps) context_.errors.Add([&] { return describe(gap); });
      return;
    }
    context_.errors.Add([&] {
      Diagnostic fault = describe(gaps[0]);
      const auto shown = gaps.begin() + std::min<int>(gaps.size(), 9);
      fault.notes.push_back({absl::StrFormat(
          "%s has gaps in %d more microbatches: %s%s", subject, gaps.size() - 1,
          absl::StrJoin(gaps.begin() + 1, shown, ", "),
          shown == gaps.end() ? "" : ", ...")});
      return fault;
    });
  }

  void CheckStage(int stage) {
    ReportGaps(
        absl::StrCat("stage ", stage),
        [&](int microbatch) {
          return index_.Forward(stage, microbatch) == kNone ||
                 (backward_ &&
                  (index_.BackwardInput(stage, microbatch) == kNone ||
                   index_.BackwardWeight(stage, microbatch) == kNone));
        },
        [&](int microbatch) { return MissingCompute(stage, microbatch); });
  }

  Diagnostic MissingCompute(int stage, int microbatch) const {
    const int forward = index_.Forward(stage, microbatch);
    const int input = index_.BackwardInput(stage, microbatch);
    const int weight = index_.BackwardWeight(stage, microbatch);
    std::vector<std::string> names;
    if (forward == kNone) names.push_back(Miss(Action::F(stage, microbatch)));
    if (backward_ && (input == kNone || weight == kNone)) {
      const auto make = input != kNone    ? Action::W
                        : weight != kNone ? Action::I
                                          : Action::B;
      names.push_back(Miss(make(stage, microbatch)));
    }
    const std::string missing = absl::StrJoin(names, " and ");
    // The nearest action that is there.
    const int anchor = input != kNone    ? input
                       : weight != kNone ? weight
                                         : forward;
    Diagnostic fault{
        .code = DiagnosticCode::kMissingAction,
        .message = missing + (names.size() > 1 ? " are" : " is") + " missing",
        .at = {schedule_.placement[stage], kNone},
        .remedy = absl::StrFormat("add %s to rank %d's row", missing,
                                  schedule_.placement[stage])};
    if (anchor != kNone) fault.at = index_.ref(anchor);
    return fault;
  }

  void CheckCopies(int stage) {
    ReportGaps(
        absl::StrCat("the offloading of stage ", stage),
        [&](int microbatch) {
          const int ends = (index_.Offload(stage, microbatch) != kNone) +
                           (index_.Reload(stage, microbatch) != kNone);
          return ends == 1 || (ends == 2 && !backward_);
        },
        [&](int microbatch) { return MissingCopy(stage, microbatch); });
  }

  Diagnostic MissingCopy(int stage, int microbatch) const {
    const int offload = index_.Offload(stage, microbatch);
    const int present =
        offload != kNone ? offload : index_.Reload(stage, microbatch);
    const std::string name = context_.Name(present);
    Diagnostic fault{.code = DiagnosticCode::kMissingAction,
                     .at = index_.ref(present)};
    if (!backward_) {
      fault.message = name + " has nothing to move: there is no backward";
      fault.remedy = "remove the OFFLOADs and RELOADs, or add backwards";
      return fault;
    }
    const std::string missing =
        Miss((offload == kNone ? Action::Offload : Action::Reload)(stage,
                                                                   microbatch));
    fault.message =
        absl::StrCat(name,
                     offload == kNone ? " has nothing to bring back: "
                                      : " is never undone: ",
                     missing, " is missing");
    fault.remedy = absl::StrFormat("add %s, or remove %s", missing, name);
    if (const int input = index_.BackwardInput(stage, microbatch);
        offload != kNone && input != kNone) {
      fault.message = absl::StrFormat(
          "%s would run on offloaded activations: %s is missing",
          context_.Name(input), missing);
      fault.at = index_.ref(input);
      fault.notes.push_back(context_.Here(offload));
    }
    return fault;
  }

  void CheckEdge(int source, int destination) {
    const bool needed = backward_ || source < destination;
    ReportGaps(
        absl::StrFormat("the traffic from stage %d to stage %d", source,
                        destination),
        [&](int microbatch) {
          const Message message{source, destination, microbatch};
          const int ends =
              (index_.Send(message) != kNone) + (index_.Recv(message) != kNone);
          return ends != (needed ? 2 : 0);
        },
        [&](int microbatch) {
          return MissingMessage({source, destination, microbatch}, needed);
        });
  }

  // Notes that the fault being made lacks `action`, and returns its name.
  std::string Miss(const Action& action) const {
    context_.missing.emplace_back(context_.errors.kept().size(), action);
    return ToString(action);
  }

  std::string AddEnd(const Action& end) const {
    return absl::StrFormat("add %s to rank %d's row", Miss(end),
                           schedule_.placement[end.stage]);
  }

  Diagnostic MissingMessage(const Message& message, bool needed) const {
    const Action send = Action::Send(message), recv = Action::Recv(message);
    const bool has_send = index_.Send(message) != kNone;
    const int present = has_send ? index_.Send(message) : index_.Recv(message);
    if (present == kNone) {
      const int consumer = index_.Consumer(message);
      return {.code = DiagnosticCode::kMissingAction,
              .message = absl::StrFormat(
                  "%s and %s are missing; a schedule holds all its messages or "
                  "none",
                  ToString(send), ToString(recv)),
              .at = consumer == kNone
                        ? ActionRef{schedule_.placement[recv.stage], kNone}
                        : index_.ref(consumer),
              .remedy = AddEnd(send) + ", and " + AddEnd(recv)};
    }
    const Action& absent = has_send ? recv : send;
    return {
        .code = DiagnosticCode::kUnmatchedMessage,
        .message =
            context_.Name(present) +
            (needed ? absl::StrFormat(" has no %s on rank %d", ToString(absent),
                                      schedule_.placement[absent.stage])
                    : " carries a gradient, but there is no backward"),
        .at = index_.ref(present),
        .remedy = needed ? AddEnd(absent)
                         : "remove the SEND_B and RECV_B, or add backwards"};
  }

  Context& context_;
  const ActionIndex& index_;
  const Schedule& schedule_;
  const bool backward_;
  std::vector<Usage> stages_;
  std::vector<Usage> microbatches_;
};

}  // namespace

void CheckComplete(Context& context) { CompletenessChecker(context).Run(); }

}  // namespace pipeloom::verify
