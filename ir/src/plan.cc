#include "pipeloom/ir/plan.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>

#include "absl/strings/str_cat.h"

namespace pipeloom {
namespace {

// FNV-1a over whole integers. absl::Hash differs from process to process.
class Hasher {
 public:
  template <typename... Values>
  void Add(Values... values) {
    for (uint64_t value : {static_cast<uint64_t>(values)...}) {
      state_ = (state_ ^ value) * 0x100000001b3;
      state_ ^= state_ >> 32;
    }
  }
  uint64_t state() const { return state_; }

 private:
  uint64_t state_ = 0xcbf29ce484222325;
};

}  // namespace

std::map<int, Link> LinksOfQueues(const Plan& plan, int rank) {
  std::map<int, Link> links;
  for (const PlanStep& step : plan.ranks[rank].steps) {
    if (step.kind == StepKind::kTransfer && step.queue != 0)
      links.try_emplace(step.queue, plan.LinkOf(step.action));
  }
  return links;
}

int MostBuffers(const Plan& plan) {
  int most = 0;
  for (const RankPlan& rank : plan.ranks) most = std::max(most, rank.num_slots);
  return most;
}

std::string ToString(Link link) {
  return absl::StrCat("the link from rank ", link.source, " to rank ",
                      link.destination);
}

std::string ToString(StreamId stream) {
  if (stream == StreamId::kCopy) return "copy";
  return stream == StreamId::kCompute ? "compute" : "comm";
}

std::string ToString(const Collective& collective) {
  const int subject = collective.subject;
  switch (collective.kind) {
    case CollectiveKind::kReplicaGradients:
      return absl::StrCat("stage ", subject, "'s gradients, across replicas");
    case CollectiveKind::kTiedGradients:
      return absl::StrCat("tied weight ", subject);
    case CollectiveKind::kReplicaTiedGradients:
      return absl::StrCat("tied weight ", subject, ", across replicas");
    case CollectiveKind::kGradientNorm:
      return "the gradient norm";
    case CollectiveKind::kGroupGradientNorm:
      return absl::StrCat("the gradient norm, across group ", subject);
    case CollectiveKind::kLoss:
      return "the loss";
    case CollectiveKind::kReplicaLoss:
      return "the loss, across replicas";
    case CollectiveKind::kCosts:
      return "the measured costs";
    case CollectiveKind::kMeeting:
      return "the call's settings";
    case CollectiveKind::kReplicaMeeting:
      return "the call's settings, across replicas";
  }
  return "?";
}

std::string ToString(const PlanStep& step) {
  std::string action = ToString(step.action);
  const std::string stream = step.queue == 0
                                 ? ToString(step.stream)
                                 : absl::StrCat("queue ", step.queue);
  switch (step.kind) {
    case StepKind::kCompute:
    case StepKind::kCopy:
      return action;
    case StepKind::kReserve:
      return "reserve for " + action;
    case StepKind::kEvict:
      return "evict " + action;
    case StepKind::kHold:
      return absl::StrCat("hold ", action, " in slot ", step.index);
    case StepKind::kShapes:
      return absl::StrCat("shapes of ", action);
    case StepKind::kAllocate:
      return absl::StrCat("allocate slot ", step.index, " for ", action);
    case StepKind::kTransfer:
      return absl::StrCat(action, " in slot ", step.index);
    case StepKind::kPrepare:
      return absl::StrCat("prepare collective ", step.index);
    case StepKind::kAllReduce:
      return absl::StrCat("all-reduce collective ", step.index);
    case StepKind::kFinish:
      return absl::StrCat("finish collective ", step.index);
    case StepKind::kRecord:
      return absl::StrCat(stream, " records event ", step.index);
    case StepKind::kWait:
      return absl::StrCat(stream, " waits for event ", step.index);
    case StepKind::kRelease:
      return absl::StrCat("release slot ", step.index, " of ", action);
  }
  return "?";
}

uint64_t Digest(const Plan& plan) {
  Hasher hash;
  hash.Add(plan.num_microbatches, plan.sends_shapes, plan.placement.size(),
           plan.skips.size(), plan.collectives.size(), plan.ranks.size());
  for (int rank : plan.placement) hash.Add(rank);
  for (const Skip& skip : plan.skips) hash.Add(skip.source, skip.destination);
  for (const Collective& collective : plan.collectives) {
    hash.Add(collective.kind, collective.subject, collective.ranks.size());
    for (int rank : collective.ranks) hash.Add(rank);
  }
  for (const RankPlan& rank : plan.ranks) {
    hash.Add(rank.steps.size(), rank.num_events, rank.num_slots);
    for (const PlanStep& step : rank.steps) {
      const Action& action = step.action;
      hash.Add(step.kind, step.stream, step.group_continues, step.index,
               action.kind, action.other_kind, action.stage, action.microbatch,
               action.other_stage, action.other_microbatch);
      // Flight records hold the digests of Plans that had no queues.
      if (step.queue != 0) hash.Add(step.queue);
    }
  }
  return hash.state();
}

}  // namespace pipeloom
