// One cell of a schedule: a piece of compute, one end of a message, a sharding
// request, or a copy of saved activations.

#ifndef PIPELOOM_IR_ACTION_H_
#define PIPELOOM_IR_ACTION_H_

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace pipeloom {

// Stands in an index field that does not apply.
inline constexpr int kNone = -1;

enum class ActionKind : uint8_t {
  kForward,         // F
  kBackwardInput,   // I: the gradient of the stage's inputs
  kBackwardWeight,  // W: the gradient of its weights
  kBackward,        // B: both
  kOverlap,         // a forward and a backward, run as one action
  kSendForward,     // SEND_F
  kRecvForward,     // RECV_F
  kSendBackward,    // SEND_B
  kRecvBackward,    // RECV_B
  kUnshard,         // UNSHARD
  kReshard,         // RESHARD
  kReduceGrad,      // REDUCE_GRAD
  kOffload,         // OFFLOAD: what a forward has saved goes to the host
  kReload,          // RELOAD: and comes back
};

enum class ActionGroup : uint8_t {
  kCompute,
  kSend,
  kRecv,
  kSharding,
  kCopy,
  kUnknown
};

// kUnknown for a number that is no ActionKind.
constexpr ActionGroup GroupOf(ActionKind kind) {
  switch (kind) {
    case ActionKind::kForward:
    case ActionKind::kBackwardInput:
    case ActionKind::kBackwardWeight:
    case ActionKind::kBackward:
    case ActionKind::kOverlap:
      return ActionGroup::kCompute;
    case ActionKind::kSendForward:
    case ActionKind::kSendBackward:
      return ActionGroup::kSend;
    case ActionKind::kRecvForward:
    case ActionKind::kRecvBackward:
      return ActionGroup::kRecv;
    case ActionKind::kUnshard:
    case ActionKind::kReshard:
    case ActionKind::kReduceGrad:
      return ActionGroup::kSharding;
    case ActionKind::kOffload:
    case ActionKind::kReload:
      return ActionGroup::kCopy;
  }
  return ActionGroup::kUnknown;
}
constexpr bool IsKnown(ActionKind kind) {
  return GroupOf(kind) != ActionGroup::kUnknown;
}
constexpr bool IsCompute(ActionKind kind) {
  return GroupOf(kind) == ActionGroup::kCompute;
}
constexpr bool IsSharding(ActionKind kind) {
  return GroupOf(kind) == ActionGroup::kSharding;
}
constexpr bool IsCopy(ActionKind kind) {
  return GroupOf(kind) == ActionGroup::kCopy;
}
constexpr bool IsSend(ActionKind kind) {
  return GroupOf(kind) == ActionGroup::kSend;
}
constexpr bool IsRecv(ActionKind kind) {
  return GroupOf(kind) == ActionGroup::kRecv;
}
constexpr bool IsMessage(ActionKind kind) {
  return IsSend(kind) || IsRecv(kind);
}

// What one stage hands to another for one microbatch: activations when they
// go to a later stage, gradients when they go to an earlier one.
struct Message {
  int source = kNone;
  int destination = kNone;
  int microbatch = kNone;

  constexpr bool is_forward() const { return source < destination; }
  friend constexpr auto operator<=>(const Message&, const Message&) = default;
};

// Fields that do not apply keep their defaults, so that equal actions compare
// equal. The named constructors see to that.
struct Action {
  ActionKind kind = ActionKind::kForward;
  // For an overlapped pair, its backward half: kBackward or kBackwardInput.
  ActionKind other_kind = ActionKind::kBackward;
  // The stage on this rank; for a pair, that of its forward half.
  int stage = 0;
  // kNone for a sharding action.
  int microbatch = kNone;
  // For a message, the stage at the other end, whose rank is the peer. For a
  // pair, the stage of its backward half.
  int other_stage = kNone;
  // For a pair, the microbatch of its backward half.
  int other_microbatch = kNone;

  static constexpr Action Compute(ActionKind kind, int stage, int microbatch) {
    return {.kind = kind, .stage = stage, .microbatch = microbatch};
  }
  static constexpr Action F(int stage, int microbatch) {
    return Compute(ActionKind::kForward, stage, microbatch);
  }
  static constexpr Action I(int stage, int microbatch) {
    return Compute(ActionKind::kBackwardInput, stage, microbatch);
  }
  static constexpr Action W(int stage, int microbatch) {
    return Compute(ActionKind::kBackwardWeight, stage, microbatch);
  }
  static constexpr Action B(int stage, int microbatch) {
    return Compute(ActionKind::kBackward, stage, microbatch);
  }
  static constexpr Action Overlap(const Action& forward,
                                  const Action& backward) {
    return {ActionKind::kOverlap, backward.kind,  forward.stage,
            forward.microbatch,   backward.stage, backward.microbatch};
  }
  static constexpr Action Send(const Message& message) {
    return {.kind = message.is_forward() ? ActionKind::kSendForward
                                         : ActionKind::kSendBackward,
            .stage = message.source,
            .microbatch = message.microbatch,
            .other_stage = message.destination};
  }
  static constexpr Action Recv(const Message& message) {
    return {.kind = message.is_forward() ? ActionKind::kRecvForward
                                         : ActionKind::kRecvBackward,
            .stage = message.destination,
            .microbatch = message.microbatch,
            .other_stage = message.source};
  }
  static constexpr Action Offload(int stage, int microbatch) {
    return Compute(ActionKind::kOffload, stage, microbatch);
  }
  static constexpr Action Reload(int stage, int microbatch) {
    return Compute(ActionKind::kReload, stage, microbatch);
  }
  static constexpr Action Sharding(ActionKind kind, int stage) {
    return {.kind = kind, .stage = stage};
  }

  // The halves of an overlapped pair.
  constexpr Action forward_half() const { return F(stage, microbatch); }
  constexpr Action backward_half() const {
    return Compute(other_kind, other_stage, other_microbatch);
  }

  // What a send or a receive carries.
  constexpr Message message() const {
    return IsSend(kind) ? Message{stage, other_stage, microbatch}
                        : Message{other_stage, stage, microbatch};
  }

  friend constexpr bool operator==(const Action&, const Action&) = default;
};

// Calls `visit` on both halves of an overlapped pair, or on any other action.
template <typename Visitor>
constexpr void ForEachPart(const Action& action, Visitor&& visit) {
  if (action.kind == ActionKind::kOverlap) {
    visit(action.forward_half());
    visit(action.backward_half());
  } else {
    visit(action);
  }
}

// "F", "SEND_B", "OVERLAP_F_B", ...
std::string_view ToString(ActionKind kind);

// PyTorch's notation: "0F3", "2SEND_B1", "1UNSHARD", "(0F7;7B3)OVERLAP_F_B".
// A message on a skip connection adds the other stage: "0SEND_F3@2".
std::string ToString(const Action& action);
std::ostream& operator<<(std::ostream& out, const Action& action);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_ACTION_H_
