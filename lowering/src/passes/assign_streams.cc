#include "lowering/src/passes/assign_streams.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "lowering/src/for_each_rank.h"
#include "lowering/src/passes/buffer_cap.h"
#include "lowering/src/passes/step_writer.h"

namespace pipeloom::internal {
namespace {

using Mark = StepWriter::Mark;

// A receive's buffer is allocated this many compute actions before its place in
// the row, and a sent tensor is released this many after. More tolerates more
// drift between ranks, at the price of a few more buffers.
constexpr int kReceiveLead = 2;
constexpr int kSendSlack = 2;
// A receive joins a send that is ready less than this many transfers before it.
// Above 1, it allows for times that vary.
constexpr double kJoinedGap = 2;

Mark Later(Mark a, Mark b) { return a.position < b.position ? b : a; }

// Where a message's two ends stand in their rows.
struct Ends {
  int send = kNone;
  int recv = kNone;
};

// One end of a message, while it has a slot.
struct Buffer {
  int slot = kNone;
  // On the compute stream: the slot is filled, or allocated.
  Mark ready;
  // On its queue: the transfer has ended.
  Mark done;
};

// What all ranks are lowered from.
struct Inputs {
  const Schedule& schedule;
  const Timing& timing;
  const Plan& plan;
  const LowerOptions& options;
  const std::vector<int>& caps;
  const CopyTurns& copies;
  StageGraph graph;
  MessageTable<Ends> ends;
  // For each stage, the collective that its REDUCE_GRAD starts.
  std::vector<int> gradient_collective;
  // Under a cap, BuffersNeeded() of each rank.
  std::vector<std::vector<int>> needed;
};

class RankLowering {
 public:
  RankLowering(const Inputs& inputs, int rank)
      : in_(inputs),
        rank_(rank),
        row_(inputs.schedule.rows[rank]),
        cap_(inputs.caps.empty() ? std::numeric_limits<int>::max()
                                 : inputs.caps[rank]),
        buffers_(row_.size()),
        out_(MostSteps()),
        copies_(inputs.copies[rank], out_) {
    const bool links = in_.options.streams == StreamMode::kLink;
    for (int index = 0; index < row_.size(); ++index) {
      if (!IsMessage(row_[index].kind)) continue;
      last_message_ = index;
      if (links) queues_.try_emplace(in_.plan.LinkOf(row_[index]));
    }
    int number = 0;
    for (auto& [link, queue] : queues_) queue = ++number;
  }

  RankPlan Run() && {
    for (int& index = position_; index < row_.size();) {
      const Action& action = row_[index];
      const int count = GroupSize(index);
      if (IsMessage(action.kind)) {
        AddGroup(index, count);
      } else if (IsCompute(action.kind)) {
        AddCompute(action);
      } else if (IsSharding(action.kind)) {
        AddSharding(action);
      }
      index += count;
      StartReductions();
    }
    ReleaseSendsPostedBy(num_computed_);
    AddClosingCollectives();
    return std::move(out_).Finish();
  }

 private:
  // Short of collectives, a message takes at most a slot's filling and release,
  // its shapes, its transfer, two records and two waits.
  size_t MostSteps() const {
    return row_.size() +
           7 * std::ranges::count_if(row_, IsMessage, &Action::kind);
  }

  Buffer& BufferOf(const Action& message) {
    const Ends& ends = in_.ends[message.message()];
    return buffers_[IsSend(message.kind) ? ends.send : ends.recv];
  }

  int QueueOf(const Action& message) const {
    return queues_.empty() ? 0 : queues_.at(in_.plan.LinkOf(message));
  }

  bool IsRemote(const Message& message) const {
    return in_.plan.placement[message.source] !=
           in_.plan.placement[message.destination];
  }

  // Whether `rank` has room for one group from `first` to `last`, which are
  // messages of this rank.
  bool HasRoomForGroup(int rank, const Action& first,
                       const Action& last) const {
    if (in_.caps.empty()) return true;
    const auto index_of = [&](const Action& action) {
      const Ends& ends = in_.ends[action.message()];
      return IsSend(action.kind) == (rank == rank_) ? ends.send : ends.recv;
    };
    int held = in_.needed[rank][index_of(last)];
    for (int index = index_of(first); index <= index_of(last); ++index)
      held += IsSend(in_.schedule.rows[rank][index].kind);
    return held <= in_.caps[rank];
  }

  double Delay(const Action& message) const {
    return in_.timing.costs.Delay(message.message(), in_.plan.placement);
  }

  double Gap(const Action& first, const Action& next) const {
    return std::abs(in_.timing.ready[first.message()] -
                    in_.timing.ready[next.message()]);
  }

  // How many actions from `index` on are messages of one peer that are ready at
  // about the same time, and stand side by side in the peer's row too. As one
  // group they travel at once, in both directions. The peer reaches the same
  // answer.
  int PairedSize(int index) const {
    const Action& first = row_[index];
    const int peer = in_.plan.Peer(first);
    const auto far_end = [&](const Action& action) {
      const Ends& ends = in_.ends[action.message()];
      return IsSend(action.kind) ? ends.recv : ends.send;
    };
    int count = 1;
    for (; index + count < row_.size(); ++count) {
      const Action& next = row_[index + count];
      if (!IsMessage(next.kind) || in_.plan.Peer(next) != peer ||
          far_end(next) != far_end(first) + count ||
          QueueOf(next) != QueueOf(first) ||
          2 * Gap(first, next) > Delay(first) ||
          !HasRoomForGroup(rank_, first, next) ||
          !HasRoomForGroup(peer, first, next)) {
        break;
      }
    }
    return count;
  }

  // How many actions from `index` on go as one group. A receive that would
  // queue behind a send joins it, whoever their peers are. That only posts it
  // sooner, so the peers need not know.
  int GroupSize(int index) const {
    const Action& first = row_[index];
    if (in_.plan.sends_shapes || !IsMessage(first.kind)) return 1;
    const int count = PairedSize(index);
    const auto all = absl::MakeSpan(row_).subspan(index);
    if (in_.options.paired_groups || count == all.size() ||
        !std::ranges::all_of(all.first(count), IsSend, &Action::kind)) {
      return count;
    }
    const Action& next = all[count];
    const bool joins = IsRecv(next.kind) && QueueOf(next) == QueueOf(first) &&
                       Gap(first, next) < kJoinedGap * Delay(first) &&
                       PairedSize(index + count) == 1 &&
                       HasRoomForGroup(rank_, first, next);
    return joins ? count + 1 : count;
  }

  // Gives each message a slot with a step of `kind`, and marks them all ready.
  void FillSlots(StepKind kind, absl::Span<const Action> messages) {
    if (messages.empty()) return;
    ReleaseSends(out_.slots_in_use() + std::ssize(messages) - cap_);
    for (const Action& message : messages) {
      const int slot = BufferOf(message).slot = out_.TakeSlot();
      out_.Add({.kind = kind, .index = slot, .action = message});
    }
    const Mark ready = out_.Record(StreamId::kCompute);
    for (const Action& message : messages) BufferOf(message).ready = ready;
  }

  // Whether the receives up to `index` can be allocated now, with no wait for a
  // send and with room left for all that comes before them.
  bool HasRoomFor(int index) const {
    if (in_.caps.empty()) return true;
    if (out_.slots_in_use() + std::ssize(scratch_) >= cap_) return false;
    // Going backwards: those that are allocated before their place, and the
    // sends that a group may still hold.
    int extra = 1;
    int grouped = 0;
    for (int at = index - 1; at >= position_; --at) {
      const ActionKind kind = row_[at].kind;
      grouped = IsMessage(kind) ? grouped + IsSend(kind) : 0;
      if (in_.needed[rank_][at] + extra + grouped > cap_) return false;
      extra += IsRecv(kind);
    }
    return true;
  }

  // Allocates for the receives before `due` in the row, and then, while there
  // is room, for those that have at most `computes` compute actions before
  // them.
  void AllocateAhead(int due, int computes) {
    scratch_.clear();
    for (; lookahead_ < row_.size(); ++lookahead_) {
      const Action& action = row_[lookahead_];
      if (IsCompute(action.kind)) {
        if (computes_in_lookahead_ >= computes) break;
        ++computes_in_lookahead_;
      } else if (IsRecv(action.kind)) {
        if (lookahead_ >= due && !HasRoomFor(lookahead_)) break;
        scratch_.push_back(action);
      }
    }
    FillSlots(StepKind::kAllocate, scratch_);
  }

  void AddGroup(int first, int count) {
    const absl::Span<const Action> group(&row_[first], count);
    const int queue = QueueOf(group[0]);
    if (in_.plan.sends_shapes) {
      out_.QueueWaitsFor(queue, fence_);
      out_.Add({.kind = StepKind::kShapes,
                .stream = StreamId::kComm,
                .action = group[0],
                .queue = queue});
      if (IsRecv(group[0].kind)) FillSlots(StepKind::kAllocate, group);
    } else if (lookahead_ < first + count) {
      AllocateAhead(first + count, num_computed_);
    }
    Mark ready = fence_;
    for (const Action& action : group) {
      ready = Later(ready, BufferOf(action).ready);
    }
    out_.QueueWaitsFor(queue, ready);
    for (const Action& action : group) {
      out_.Add({.kind = StepKind::kTransfer,
                .stream = StreamId::kComm,
                .group_continues = &action != &group.back(),
                .index = BufferOf(action).slot,
                .action = action,
                .queue = queue});
    }
    const Mark done = EndOn(queue);
    for (const Action& action : group) {
      BufferOf(action).done = done;
      if (IsSend(action.kind)) sent_.emplace_back(num_computed_, action);
    }
  }

  Mark EndOn(int queue) {
    const Mark done = out_.Record(StreamId::kComm, queue);
    if (in_.options.fence != Fence::kNone) unfenced_.push_back(done);
    return done;
  }

  // Waits for the `count` oldest sends and for `awaited_`, and releases them.
  void ReleaseSends(int64_t count) {
    const auto end =
        sent_.begin() + std::clamp<int64_t>(count, 0, std::ssize(sent_));
    for (auto sent = sent_.begin(); sent != end; ++sent)
      awaited_.push_back(BufferOf(sent->second).done);
    out_.ComputeWaitsFor(awaited_);
    for (auto sent = sent_.begin(); sent != end; ++sent)
      out_.Release(BufferOf(sent->second).slot, sent->second);
    sent_.erase(sent_.begin(), end);
  }

  void ReleaseSendsPostedBy(int num_computed) {
    ReleaseSends(std::ranges::count_if(
        sent_, [&](const auto& sent) { return sent.first <= num_computed; }));
  }

  bool IsFenced(const Action& action) const {
    return in_.options.fence == Fence::kAll ||
           (in_.options.fence == Fence::kReductions &&
            action.kind == ActionKind::kReduceGrad);
  }

  void AddAction(const Action& action) {
    if (IsFenced(action)) out_.ComputeWaitsFor(unfenced_);
    out_.Add({.kind = StepKind::kCompute, .action = action});
    if (IsFenced(action)) fence_ = out_.Record(StreamId::kCompute);
  }

  void AddCompute(const Action& action) {
    copies_.Before(action);
    // Behind a fence a receive overlaps nothing, and needs no early buffer.
    if (!in_.plan.sends_shapes && !IsFenced(action))
      AllocateAhead(position_, num_computed_ + kReceiveLead);
    in_.graph.ForEachInput(action, [&](const Message& message) {
      if (IsRemote(message))
        awaited_.push_back(BufferOf(Action::Recv(message)).done);
    });
    if (IsFenced(action)) {
      awaited_.insert(awaited_.end(), unfenced_.begin(), unfenced_.end());
    }
    ReleaseSendsPostedBy(num_computed_ - (IsFenced(action) ? 0 : kSendSlack));

    AddAction(action);
    ++num_computed_;
    copies_.After(action);

    in_.graph.ForEachInput(action, [&](const Message& message) {
      if (IsRemote(message))
        out_.Release(BufferOf(Action::Recv(message)).slot,
                     Action::Recv(message));
    });
    scratch_.clear();
    in_.graph.ForEachOutput(action, [&](const Message& message) {
      if (IsRemote(message)) scratch_.push_back(Action::Send(message));
    });
    FillSlots(StepKind::kHold, scratch_);
  }

  void AddSharding(const Action& action) {
    AddAction(action);
    const int collective = in_.gradient_collective[action.stage];
    if (action.kind == ActionKind::kReduceGrad && collective != kNone &&
        std::ranges::count(reductions_, collective) == 0) {
      reductions_.push_back(collective);
    }
  }

  // On one queue, a message would wait for a reduction's end. With a queue for
  // each link it waits for the start, which only a second reduction delays.
  void StartReductions() {
    while (started_.size() < reductions_.size() &&
           (position_ > last_message_ ||
            in_.options.collectives.reduce_at_once ||
            (started_.empty() && in_.options.streams == StreamMode::kLink))) {
      started_.push_back(StartCollective(reductions_[started_.size()]));
    }
  }

  Mark StartCollective(int index) {
    out_.Add({.kind = StepKind::kPrepare, .index = index});
    out_.QueueWaitsFor(0, out_.Record(StreamId::kCompute));
    out_.Add({.kind = StepKind::kAllReduce,
              .stream = StreamId::kComm,
              .index = index});
    return EndOn(0);
  }

  void FinishCollective(int index, Mark done) {
    awaited_.push_back(done);
    out_.ComputeWaitsFor(awaited_);
    out_.Add({.kind = StepKind::kFinish, .index = index});
  }

  void AddClosingCollectives() {
    for (int i = 0; i < started_.size(); ++i)
      FinishCollective(reductions_[i], started_[i]);
    for (int index = 0; index < in_.plan.collectives.size(); ++index) {
      const Collective& collective = in_.plan.collectives[index];
      if (collective.kind != CollectiveKind::kReplicaGradients &&
          std::ranges::binary_search(collective.ranks, rank_)) {
        FinishCollective(index, StartCollective(index));
      }
    }
  }

  const Inputs& in_;
  const int rank_;
  const std::vector<Action>& row_;
  const int cap_;
  // Empty if there is one queue.
  std::map<Link, int> queues_;
  int last_message_ = kNone;
  // By index in the row.
  std::vector<Buffer> buffers_;
  StepWriter out_;
  CopyWriter copies_;
  // The action of the row that is being lowered.
  int position_ = 0;
  int num_computed_ = 0;
  // Every receive before this index of the row has its buffer.
  int lookahead_ = 0;
  int computes_in_lookahead_ = 0;
  // Sends that still hold a slot, each with `num_computed_` as it was posted.
  std::vector<std::pair<int, Action>> sent_;
  // What the compute stream is about to wait for.
  std::vector<Mark> awaited_;
  // The end of the latest fenced action, and of all communication since.
  Mark fence_;
  std::vector<Mark> unfenced_;
  // The collectives of the REDUCE_GRADs so far, and the ends of those started.
  std::vector<int> reductions_;
  std::vector<Mark> started_;
  std::vector<Action> scratch_;
};

}  // namespace

Plan AssignStreams(const Schedule& placed, const Timing& timing,
                   std::vector<Collective> collectives,
                   const LowerOptions& options, const std::vector<int>& caps,
                   const CopyTurns& copies) {
  Plan plan{.name = placed.name,
            .num_microbatches = placed.num_microbatches,
            .placement = placed.placement,
            .skips = placed.skips,
            .sends_shapes = options.send_shapes,
            .collectives = std::move(collectives)};
  Inputs inputs{placed,
                timing,
                plan,
                options,
                caps,
                copies,
                StageGraph(placed),
                MessageTable<Ends>(placed, {}),
                std::vector<int>(placed.num_stages(), kNone)};
  inputs.needed.resize(placed.num_ranks());
  size_t size = 0;
  for (const std::vector<Action>& row : placed.rows) size += row.size();
  ForEachRank(placed.num_ranks(), size, [&](int rank) {
    if (!caps.empty())
      inputs.needed[rank] = BuffersNeeded(placed, inputs.graph, rank);
    const std::vector<Action>& row = placed.rows[rank];
    for (int index = 0; index < row.size(); ++index) {
      if (!IsMessage(row[index].kind)) continue;
      Ends& ends = inputs.ends[row[index].message()];
      (IsSend(row[index].kind) ? ends.send : ends.recv) = index;
    }
  });
  for (int index = 0; index < plan.collectives.size(); ++index) {
    const Collective& collective = plan.collectives[index];
    if (collective.kind == CollectiveKind::kReplicaGradients) {
      inputs.gradient_collective[collective.subject] = index;
    }
  }
  plan.ranks.resize(placed.num_ranks());
  ForEachRank(placed.num_ranks(), size, [&](int rank) {
    plan.ranks[rank] = RankLowering(inputs, rank).Run();
  });
  return plan;
}

}  // namespace pipeloom::internal
