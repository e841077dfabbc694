// Follows every tensor through one rank's steps.
//
// A tensor only ever passes between the compute stream and a queue, of which
// the copy stream is one. So happens-before is two numbers for each queue: the
// position of its latest record that the compute stream has waited for, and the
// reverse. A step may touch what the other stream touched only at an earlier
// position than that.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lowering/src/checker/checks.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// How far one microbatch has come on one stage.
enum class Progress : uint8_t { kNothing, kForward, kInputGradient, kAll };

// The life of one end of a message. A send is made, announced, held and moved;
// a receive is announced, allocated, moved and consumed. Then both are
// released.
struct End {
  bool made = false;
  bool announced = false;
  bool moved = false;
  bool consumed = false;
  bool released = false;
  int slot = kNone;
};

struct Slot {
  const End* owner = nullptr;
  // The position of its latest hold, allocation or transfer.
  int touched = kNone;
  // For a receive: how many from its peer were allocated before it.
  int turn = 0;
};

// What a forward has saved, on its way to the host and back. Each is the
// position of a step.
struct Saved {
  int forward = kNone;
  int offload = kNone;
  int evict = kNone;
  int reserve = kNone;
  int reload = kNone;
};

struct CollectiveState {
  int parts_done = 0;
  int touched = kNone;
};

// The state that all ranks add to. Each touches only its own stages' progress
// and its own ends of messages.
struct Tables {
  explicit Tables(const Plan& plan)
      : graph(plan.num_stages(), plan.skips),
        microbatches(plan.num_microbatches),
        progress(plan.num_stages() * microbatches, Progress::kNothing),
        ends(2 * microbatches * graph.num_edges()),
        collective_members(plan.collectives.size()) {}

  Progress& progress_of(int stage, int microbatch) {
    return progress[stage * microbatches + microbatch];
  }
  End& end(const Message& message, bool send) {
    const size_t edge = graph.EdgeIndex(message.source, message.destination);
    return ends[(2 * edge + send) * microbatches + message.microbatch];
  }

  StageGraph graph;
  size_t microbatches;
  std::vector<Progress> progress;
  std::vector<End> ends;
  std::vector<std::atomic<int>> collective_members;
};

// Walks one rank's steps, and stops at the first problem.
class RankDataflow {
 public:
  RankDataflow(const Plan& plan, int rank, Tables& tables)
      : plan_(plan),
        rank_(rank),
        tables_(tables),
        events_(plan.ranks[rank].num_events, kNone),
        slots_(plan.ranks[rank].num_slots),
        collectives_(plan.collectives.size()),
        allocated_from_(plan.num_ranks()),
        received_from_(plan.num_ranks()),
        copies_(std::ranges::any_of(steps(), [](const PlanStep& step) {
          return IsCopy(step.action.kind);
        })) {}

  absl::Status Run() {
    for (position_ = 0; position_ < steps().size(); ++position_) {
      Check(steps()[position_]);
      if (!problem_.empty())
        return StepError(plan_, rank_, position_, problem_);
    }
    for (const Slot& slot : slots_) {
      if (slot.owner != nullptr)
        return StepError(plan_, rank_, slot.touched,
                         "its slot is never released");
    }
    for (const auto& [key, saved] : saved_) {
      if (saved.offload != kNone)
        return StepError(plan_, rank_, saved.offload, "no backward follows it");
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<PlanStep>& steps() const {
    return plan_.ranks[rank_].steps;
  }
  End& EndOf(const Action& action) {
    return tables_.end(action.message(), IsSend(action.kind));
  }

  // Keeps the first problem. Returns `holds`.
  template <typename... Words>
  bool Require(bool holds, const Words&... words) {
    if (!holds) [[unlikely]]
      Fail(words...);
    return holds;
  }
  template <typename... Words>
  [[gnu::noinline]] void Fail(const Words&... words) {
    if (problem_.empty()) problem_ = absl::StrCat(Text(words)...);
  }
  static std::string Text(const Action& action) { return ToString(action); }
  static std::string Text(const char* text) { return text; }
  static std::string Text(int number) { return absl::StrCat(number); }

  // The latest record on `other`'s stream that `waiter`'s has waited for. One
  // of the two is the compute stream.
  int& Awaited(const PlanStep& waiter, const PlanStep& other) {
    const bool of_copies =
        waiter.stream == StreamId::kCopy || other.stream == StreamId::kCopy;
    const size_t index =
        (of_copies ? 0 : 2 + 2 * (waiter.queue + other.queue)) +
        (waiter.stream == StreamId::kCompute ? 0 : 1);
    if (index >= awaited_.size()) awaited_.resize(index + 1, kNone);
    return awaited_[index];
  }

  // Requires that the step at `earlier` is done before the current one starts.
  void RequireAfter(int earlier) {
    const PlanStep& before = steps()[earlier];
    const PlanStep& now = steps()[position_];
    Require(before.stream == now.stream ? before.queue == now.queue
                                        : earlier < Awaited(now, before),
            "it races with step ", earlier,
            " on the other stream; no event orders them");
  }

  void Check(const PlanStep& step) {
    switch (step.kind) {
      case StepKind::kCompute:
        if (IsCompute(step.action.kind)) CheckCompute(step.action);
        break;
      case StepKind::kShapes:
        CheckShapes(step.action);
        break;
      case StepKind::kHold:
      case StepKind::kAllocate:
        CheckFill(step);
        break;
      case StepKind::kTransfer:
        CheckTransfer(step);
        break;
      case StepKind::kRelease:
        CheckRelease(step);
        break;
      case StepKind::kPrepare:
      case StepKind::kAllReduce:
      case StepKind::kFinish:
        CheckCollective(step);
        break;
      case StepKind::kRecord:
        events_[step.index] = position_;
        break;
      case StepKind::kWait:
        CheckWait(step);
        break;
      case StepKind::kReserve:
      case StepKind::kCopy:
      case StepKind::kEvict:
        CheckCopy(step);
        break;
    }
  }

  void CheckWait(const PlanStep& step) {
    const int record = events_[step.index];
    if (!Require(record != kNone, "the event has not been recorded")) return;
    if ((steps()[record].stream == StreamId::kCompute) ==
        (step.stream == StreamId::kCompute))
      return;
    int& awaited = Awaited(step, steps()[record]);
    awaited = std::max(awaited, record);
  }

  void CheckCompute(const Action& action) {
    ForEachPart(action, [&](const Action& part) {
      Progress& progress = tables_.progress_of(part.stage, part.microbatch);
      const bool forward = part.kind == ActionKind::kForward;
      const Progress needed = forward ? Progress::kNothing
                              : part.kind == ActionKind::kBackwardWeight
                                  ? Progress::kInputGradient
                                  : Progress::kForward;
      Require(progress == needed, part, " is repeated or out of order");
      progress = forward ? Progress::kForward
                 : part.kind == ActionKind::kBackwardInput
                     ? Progress::kInputGradient
                     : Progress::kAll;
      if (copies_) CheckSaved(part);
      tables_.graph.ForEachInput(
          part, [&](const Message& message) { CheckInput(message); });
      tables_.graph.ForEachOutput(part, [&](const Message& message) {
        tables_.end(message, true).made = true;
      });
    });
  }

  void CheckSaved(const Action& part) {
    const std::pair key(part.stage, part.microbatch);
    if (part.kind == ActionKind::kForward) {
      saved_[key].forward = position_;
    } else if (const auto found = saved_.extract(key);
               !found.empty() && found.mapped().offload != kNone) {
      const Saved& saved = found.mapped();
      Require(saved.evict != kNone, "what was offloaded is never evicted");
      if (Require(saved.reload != kNone, "its activations are offloaded"))
        RequireAfter(saved.reload);
    }
  }

  void CheckCopy(const PlanStep& step) {
    const auto found = saved_.find({step.action.stage, step.action.microbatch});
    if (!Require(found != saved_.end(),
                 "it is not between its forward and its backward"))
      return;
    Saved& saved = found->second;
    const bool reloads = step.action.kind == ActionKind::kReload;
    const auto follow = [&](int earlier, int& own) {
      if (Require(earlier != kNone && own == kNone,
                  "it is repeated or out of order"))
        own = position_;
      return own == position_;
    };
    if (step.kind == StepKind::kCopy) {
      const int earlier = reloads ? saved.reserve : saved.forward;
      if (follow(earlier, reloads ? saved.reload : saved.offload))
        RequireAfter(earlier);
    } else if (step.kind == StepKind::kReserve) {
      Require(reloads, "only a RELOAD is reserved for");
      follow(saved.offload, saved.reserve);
    } else if (Require(!reloads, "only an OFFLOAD is evicted") &&
               follow(saved.offload, saved.evict)) {
      RequireAfter(saved.offload);
    }
  }

  void CheckInput(const Message& message) {
    if (plan_.placement[message.source] == rank_) {
      Require(tables_.end(message, true).made, "stage ", message.source,
              " has not made its input");
      return;
    }
    End& end = tables_.end(message, false);
    if (Require(end.moved && !end.released, "no slot holds its input ",
                Action::Recv(message))) {
      RequireAfter(slots_[end.slot].touched);
    }
    end.consumed = true;
  }

  void CheckShapes(const Action& action) {
    End& end = EndOf(action);
    Require(!end.announced, "the shapes are announced twice");
    Require(IsRecv(action.kind) || (end.slot != kNone && !end.released),
            "no slot holds the message");
    end.announced = true;
  }

  void CheckFill(const PlanStep& step) {
    End& end = EndOf(step.action);
    Slot& slot = slots_[step.index];
    Require(slot.owner == nullptr, "the slot is still in use by step ",
            slot.touched);
    Require(end.slot == kNone, "the message has had a slot already");
    if (step.kind == StepKind::kHold) {
      Require(IsSend(step.action.kind) && end.made, "no compute has made it");
    } else {
      Require(IsRecv(step.action.kind), "only a receive is allocated");
      Require(end.announced == plan_.sends_shapes,
              "its shapes are not known yet");
      slot.turn = allocated_from_[plan_.Peer(step.action)]++;
      ++receives_waiting_;
    }
    end.slot = step.index;
    slot.owner = &end;
    slot.touched = position_;
  }

  void CheckTransfer(const PlanStep& step) {
    End& end = EndOf(step.action);
    Slot& slot = slots_[step.index];
    if (!Require(slot.owner == &end, "the slot does not hold this message"))
      return;
    Require(!end.moved, "the message is moved twice");
    Require(end.announced == plan_.sends_shapes,
            "its shapes have not been announced");
    RequireAfter(slot.touched);
    if (IsRecv(step.action.kind)) {
      // A host transport posts each receive as soon as it is allocated.
      Require(slot.turn == received_from_[plan_.Peer(step.action)]++,
              "receives from one peer must be allocated in their order");
      --receives_waiting_;
    }
    end.moved = true;
    slot.touched = position_;
  }

  void CheckRelease(const PlanStep& step) {
    End& end = EndOf(step.action);
    Slot& slot = slots_[step.index];
    if (!Require(slot.owner == &end, "the slot does not hold this message"))
      return;
    Require(end.moved, "the message has not been moved");
    Require(IsSend(step.action.kind) || end.consumed,
            "no compute has read the message");
    RequireAfter(slot.touched);
    end.released = true;
    slot.owner = nullptr;
  }

  void CheckCollective(const PlanStep& step) {
    CollectiveState& state = collectives_[step.index];
    const int part =
        static_cast<int>(step.kind) - static_cast<int>(StepKind::kPrepare);
    if (!Require(state.parts_done++ == part, "it is repeated or out of order"))
      return;
    if (part > 0) RequireAfter(state.touched);
    // An all-reduce may be made of sends, which such a receive would meet.
    Require(plan_.collectives[step.index].ranks.size() == 1 ||
                receives_waiting_ == 0,
            "a receive is allocated but not yet posted");
    state.touched = position_;
    if (step.kind == StepKind::kFinish)
      ++tables_.collective_members[step.index];
  }

  const Plan& plan_;
  const int rank_;
  Tables& tables_;
  int position_ = 0;
  std::string problem_;
  std::vector<int> awaited_;
  // For each event, the position of its latest record.
  std::vector<int> events_;
  std::vector<Slot> slots_;
  std::vector<CollectiveState> collectives_;
  std::vector<int> allocated_from_;
  std::vector<int> received_from_;
  const bool copies_;
  // By stage and microbatch, from a forward until its backward.
  std::map<std::pair<int, int>, Saved> saved_;
  int receives_waiting_ = 0;
};

}  // namespace

absl::Status CheckDataflow(const Plan& plan) {
  Tables tables(plan);
  PIPELOOM_RETURN_IF_ERROR(CheckEachRank(
      plan, [&](int rank) { return RankDataflow(plan, rank, tables).Run(); }));
  const bool trains = std::ranges::max(tables.progress) > Progress::kForward;
  const Progress complete = trains ? Progress::kAll : Progress::kForward;
  const auto short_of = std::ranges::find_if(
      tables.progress, [&](Progress p) { return p != complete; });
  if (short_of != tables.progress.end()) {
    const size_t index = short_of - tables.progress.begin();
    return absl::InvalidArgumentError(absl::StrFormat(
        "stage %d does not finish microbatch %d", index / tables.microbatches,
        index % tables.microbatches));
  }
  for (int index = 0; index < plan.collectives.size(); ++index) {
    if (tables.collective_members[index] !=
        plan.collectives[index].ranks.size()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "collective %d is not finished by all its ranks", index));
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
