#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/str_format.h"
#include "lowering/src/checker/checks.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Keeps the checker's tables in proportion to any Plan that could run.
constexpr int64_t kMostMessages = int64_t{1} << 28;

bool InRange(int value, int64_t count) { return value >= 0 && value < count; }

absl::Status CheckHeader(const Plan& plan) {
  int64_t num_steps = 0;
  for (const RankPlan& rank : plan.ranks) {
    num_steps += rank.steps.size();
    if (!InRange(rank.num_events, rank.steps.size() + 1) ||
        !InRange(rank.num_slots, rank.steps.size() + 1)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "rank %d has more events or slots than steps, or a negative number",
          &rank - plan.ranks.data()));
    }
  }
  const int64_t microbatches = plan.num_microbatches;
  if (microbatches < 1 || plan.num_stages() < 1 ||
      microbatches * plan.num_stages() > num_steps ||
      microbatches * (plan.num_stages() + plan.skips.size()) > kMostMessages) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d steps cannot run %d microbatches on %d stages",
                        num_steps, microbatches, plan.num_stages()));
  }
  for (int stage = 0; stage < plan.num_stages(); ++stage) {
    if (!InRange(plan.placement[stage], plan.num_ranks())) {
      return absl::InvalidArgumentError(
          absl::StrFormat("stage %d is on no rank of the Plan", stage));
    }
  }
  std::set<Skip> skips;
  for (const Skip& skip : plan.skips) {
    if (!InRange(skip.source, plan.num_stages()) ||
        !InRange(skip.destination, plan.num_stages()) ||
        skip.destination < skip.source + 2 || !skips.insert(skip).second) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the skip from stage %d to %d is repeated, or passes no stage",
          skip.source, skip.destination));
    }
  }
  for (int index = 0; index < plan.collectives.size(); ++index) {
    const std::vector<int>& ranks = plan.collectives[index].ranks;
    if (plan.collectives[index].kind >= CollectiveKind::kCosts) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "collective %d is of no kind that a Plan has", index));
    }
    if (ranks.empty() || ranks.front() < 0 ||
        ranks.back() >= plan.num_ranks() ||
        std::ranges::adjacent_find(ranks, std::greater_equal()) !=
            ranks.end()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "collective %d needs ranks of the Plan, ascending", index));
    }
  }
  return absl::OkStatus();
}

// Each returns what is wrong, or null.
class StepChecks {
 public:
  StepChecks(const Plan& plan, const StageGraph& graph, int rank)
      : plan_(plan), graph_(graph), rank_(rank) {}

  const char* Check(const PlanStep& step) {
    const char* problem = CheckFields(step);
    return problem != nullptr ? problem : CheckQueue(step);
  }

  // Once all steps have been seen.
  const char* CheckQueueIsUsed(const PlanStep& step) const {
    return step.queue == 0 || link_of_queue_.contains(step.queue)
               ? nullptr
               : "its queue carries no message";
  }

 private:
  const char* CheckQueue(const PlanStep& step) {
    if (step.queue != 0 &&
        (step.stream != StreamId::kComm || step.kind == StepKind::kAllReduce ||
         !InRange(step.queue, 2 * int64_t{plan_.num_ranks()}))) {
      return "it cannot be on this queue";
    }
    if (step.kind != StepKind::kTransfer && step.kind != StepKind::kShapes)
      return nullptr;
    if (step.group_continues && (&step + 1)->queue != step.queue)
      return "a group is on one queue";
    const Link link = plan_.LinkOf(step.action);
    if (queue_of_link_.try_emplace(link, step.queue).first->second !=
        step.queue) {
      return "an earlier message of its link took another queue";
    }
    return step.queue == 0 ||
                   link_of_queue_.try_emplace(step.queue, link).first->second ==
                       link
               ? nullptr
               : "its queue belongs to another link";
  }

  const char* CheckFields(const PlanStep& step) const {
    const RankPlan& mine = plan_.ranks[rank_];
    if (step.group_continues &&
        (step.kind != StepKind::kTransfer || &step == &mine.steps.back() ||
         (&step + 1)->kind != StepKind::kTransfer)) {
      return "a group holds transfers only";
    }
    if (step.kind == StepKind::kRecord || step.kind == StepKind::kWait) {
      return InRange(step.index, mine.num_events) &&
                     step.stream <= StreamId::kCopy
                 ? nullptr
                 : "there is no such event or stream";
    }
    if (step.stream != StreamOf(step.kind)) return "it is on the wrong stream";
    switch (step.kind) {
      case StepKind::kCompute:
        return CheckWork(step.action);
      case StepKind::kShapes:
        return plan_.sends_shapes ? CheckMessage(step.action)
                                  : "this Plan sends no shapes";
      case StepKind::kHold:
      case StepKind::kAllocate:
      case StepKind::kTransfer:
      case StepKind::kRelease:
        return InRange(step.index, mine.num_slots) ? CheckMessage(step.action)
                                                   : "there is no such slot";
      case StepKind::kPrepare:
      case StepKind::kAllReduce:
      case StepKind::kFinish:
        return InRange(step.index, plan_.collectives.size()) &&
                       std::ranges::binary_search(
                           plan_.collectives[step.index].ranks, rank_)
                   ? nullptr
                   : "this rank is in no such collective";
      case StepKind::kReserve:
      case StepKind::kCopy:
      case StepKind::kEvict:
        return IsCopy(step.action.kind) ? CheckPlace(step.action)
                                        : "it needs an OFFLOAD or a RELOAD";
      default:
        return "there is no such kind of step";
    }
  }

  const char* CheckPlace(const Action& action) const {
    if (!IsKnown(action.kind)) return "there is no such kind of action";
    if (!InRange(action.stage, plan_.num_stages()) ||
        plan_.placement[action.stage] != rank_) {
      return "its stage is not on this rank";
    }
    return IsSharding(action.kind) ||
                   InRange(action.microbatch, plan_.num_microbatches)
               ? nullptr
               : "there is no such microbatch";
  }

  const char* CheckWork(const Action& action) const {
    if (IsMessage(action.kind)) return "a message is no compute";
    if (IsCopy(action.kind)) return "a copy is no compute";
    if (const char* problem = CheckPlace(action)) return problem;
    if (action.kind != ActionKind::kOverlap) return nullptr;
    if (action.other_kind != ActionKind::kBackward &&
        action.other_kind != ActionKind::kBackwardInput) {
      return "the second half of a pair is B or I";
    }
    return CheckPlace(action.backward_half());
  }

  const char* CheckMessage(const Action& action) const {
    if (!IsMessage(action.kind)) return "it needs a message";
    if (const char* problem = CheckPlace(action)) return problem;
    const Message message = action.message();
    if (graph_.EdgeIndex(message.source, message.destination) == kNone ||
        action != (IsSend(action.kind) ? Action::Send(message)
                                       : Action::Recv(message))) {
      return "no edge carries this message";
    }
    return plan_.Peer(action) == rank_ ? "both its stages are on this rank"
                                       : nullptr;
  }

  const Plan& plan_;
  const StageGraph& graph_;
  const int rank_;
  std::map<Link, int> queue_of_link_;
  std::map<int, Link> link_of_queue_;
};

}  // namespace

absl::Status CheckIndices(const Plan& plan) {
  PIPELOOM_RETURN_IF_ERROR(CheckHeader(plan));
  const StageGraph graph(plan.num_stages(), plan.skips);
  return CheckEachRank(plan, [&](int rank) {
    StepChecks checks(plan, graph, rank);
    const std::vector<PlanStep>& steps = plan.ranks[rank].steps;
    for (int position = 0; position < steps.size(); ++position) {
      if (const char* problem = checks.Check(steps[position]))
        return StepError(plan, rank, position, problem);
    }
    for (int position = 0; position < steps.size(); ++position) {
      if (const char* problem = checks.CheckQueueIsUsed(steps[position]))
        return StepError(plan, rank, position, problem);
    }
    return absl::OkStatus();
  });
}

}  // namespace pipeloom::internal
