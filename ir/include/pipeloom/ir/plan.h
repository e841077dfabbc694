// The Plan: what each rank issues in one step, with nothing left to decide.

#ifndef PIPELOOM_IR_PLAN_H_
#define PIPELOOM_IR_PLAN_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pipeloom/ir/action.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// A rank has one stream that computes, and one or more that communicate. Those
// are its queues. If it offloads, one more copies to and from the host.
enum class StreamId : uint8_t { kCompute, kComm, kCopy };

// A directed edge between two ranks.
struct Link {
  int source = 0;
  int destination = 0;

  friend constexpr auto operator<=>(const Link&, const Link&) = default;
};

enum class StepKind : uint8_t {
  // Runs `action`, which is compute or sharding, on the compute stream. It
  // reads its inputs from the slots that hold their messages.
  kCompute,
  // Puts the output for the send `action` in slot `index`, as contiguous
  // tensors, on the compute stream.
  kHold,
  // Sends or receives the shapes of `action`'s message on the comm stream. The
  // receiving host blocks until it has them.
  kShapes,
  // Gives slot `index` fresh memory, on the compute stream, for the receive
  // `action`.
  kAllocate,
  // Sends or receives `action`'s tensors, held in slot `index`, on the comm
  // stream.
  kTransfer,
  // The three parts of `collectives[index]`: fill its buffers on the compute
  // stream, reduce them on the comm stream, use them on the compute stream.
  kPrepare,
  kAllReduce,
  kFinish,
  // Records event `index` on `stream`.
  kRecord,
  // Makes `stream` wait for the latest record of event `index`.
  kWait,
  // Lets go of the tensors in slot `index`, which holds `action`'s message.
  kRelease,
  // Gives the RELOAD `action` fresh memory, on the compute stream.
  kReserve,
  // Runs the OFFLOAD or RELOAD `action` on the copy stream.
  kCopy,
  // Lets go of the memory that the OFFLOAD `action` has copied.
  kEvict,
};

// The stream of a step that is neither a record nor a wait.
constexpr StreamId StreamOf(StepKind kind) {
  if (kind == StepKind::kCopy) return StreamId::kCopy;
  return kind == StepKind::kShapes || kind == StepKind::kTransfer ||
                 kind == StepKind::kAllReduce
             ? StreamId::kComm
             : StreamId::kCompute;
}

constexpr bool IsCollectivePart(StepKind kind) {
  switch (kind) {
    case StepKind::kPrepare:
    case StepKind::kAllReduce:
    case StepKind::kFinish:
      return true;
    case StepKind::kCompute:
    case StepKind::kHold:
    case StepKind::kShapes:
    case StepKind::kAllocate:
    case StepKind::kTransfer:
    case StepKind::kRecord:
    case StepKind::kWait:
    case StepKind::kRelease:
    case StepKind::kReserve:
    case StepKind::kCopy:
    case StepKind::kEvict:
      break;
  }
  return false;
}

struct PlanStep {
  StepKind kind = StepKind::kCompute;
  StreamId stream = StreamId::kCompute;
  // For kTransfer: the next step is a transfer of the same NCCL group.
  bool group_continues = false;
  // A slot, an event or a collective, as `kind` says.
  int index = kNone;
  Action action;
  // Two steps of a rank run in order exactly when `stream` and this are equal.
  // Queue 0 has the all-reduces. Any other belongs to one link, whose messages
  // then all take such a queue at both ends. It is 0 on other streams.
  int queue = 0;

  friend bool operator==(const PlanStep&, const PlanStep&) = default;
};

enum class CollectiveKind : uint8_t {
  // Averages one stage's gradients over its data-parallel replicas.
  kReplicaGradients,
  // Sums the gradients of one tied weight's copies.
  kTiedGradients,
  // Before that, averages one rank's share over the data-parallel replicas.
  kReplicaTiedGradients,
  // Sums the squared gradient norm over the pipeline.
  kGradientNorm,
  // Sums it over one further group, such as the tensor-parallel one.
  kGroupGradientNorm,
  // Hands the last stage's loss to every rank.
  kLoss,
  // Before that, averages it over the data-parallel replicas.
  kReplicaLoss,
  // Pools measured costs over all of an executor's groups. Hooks and flight
  // records show it, but it is in no Plan.
  kCosts,
  // The hosts of a pipeline compare their calls, and then those of its
  // replicas.
  // The subject counts a call's meetings. Only flight records show these.
  kMeeting,
  kReplicaMeeting,
};

struct Collective {
  CollectiveKind kind = CollectiveKind::kLoss;
  // The stage, tied weight or further group that it is about, or kNone.
  int subject = kNone;
  // The ranks of this pipeline that take part, ascending. A collective across
  // pipelines lists one: its peers are that same rank in the other pipelines,
  // which run the same Plan.
  std::vector<int> ranks;

  friend bool operator==(const Collective&, const Collective&) = default;
};

struct RankPlan {
  std::vector<PlanStep> steps;
  int num_events = 0;
  int num_slots = 0;

  friend bool operator==(const RankPlan&, const RankPlan&) = default;
};

// A plain value, made by Lower() and judged by CheckPlan(). Stages on one rank
// hand tensors over directly, so their edges have no steps and no slots.
struct Plan {
  std::string name;
  int num_microbatches = 0;
  std::vector<int> placement;
  std::vector<Skip> skips;
  // Whether every transfer is announced by a kShapes step.
  bool sends_shapes = false;
  std::vector<Collective> collectives;
  std::vector<RankPlan> ranks;

  int num_ranks() const { return static_cast<int>(ranks.size()); }
  int num_stages() const { return static_cast<int>(placement.size()); }
  // The rank at the other end of a send or a receive.
  int Peer(const Action& message) const {
    return placement[message.other_stage];
  }
  Link LinkOf(const Action& message) const {
    return {placement[message.message().source],
            placement[message.message().destination]};
  }

  friend bool operator==(const Plan&, const Plan&) = default;
};

// The link of each of a rank's queues but 0, in a Plan that CheckPlan()
// accepts.
std::map<int, Link> LinksOfQueues(const Plan& plan, int rank);

// The most message buffers that any rank holds at once.
int MostBuffers(const Plan& plan);

// "the link from rank 0 to rank 1"
std::string ToString(Link link);
// "compute", "comm" or "copy".
std::string ToString(StreamId stream);
// Such as "tied weight 0".
std::string ToString(const Collective& collective);
// Such as "comm waits for event 3", for messages about a Plan.
std::string ToString(const PlanStep& step);

// A hash of all but the name, which is the same on every machine.
uint64_t Digest(const Plan& plan);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_PLAN_H_
