#include "lowering/src/passes/assign_streams.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "lowering/src/for_each_rank.h"
#include "lowering/src/passes/step_writer.h"

namespace pipeloom::internal {
namespace {

using Mark = StepWriter::Mark;

// A receive's buffer is allocated this many compute actions before its place in
// the row, and a sent tensor is released this many after. More tolerates more
// drift between ranks, at the price of a few more buffers.
constexpr int kReceiveLead = 2;
constexpr int kSendSlack = 2;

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
  // On the comm stream: the transfer has ended.
  Mark done;
};

// What all ranks are lowered from.
struct Inputs {
  const Schedule& schedule;
  const Timing& timing;
  const Plan& plan;
  StageGraph graph;
  MessageTable<Ends> ends;
  // For each stage, the collective that its REDUCE_GRAD starts.
  std::vector<int> gradient_collective;
};

class RankLowering {
 public:
  RankLowering(const Inputs& inputs, int rank)
      : in_(inputs),
        rank_(rank),
        row_(inputs.schedule.rows[rank]),
        buffers_(row_.size()),
        out_(MostSteps()) {}

  RankPlan Run() && {
    for (int index = 0; index < row_.size();) {
      const Action& action = row_[index];
      const int count = GroupSize(index);
      if (IsMessage(action.kind)) {
        AddGroup(index, count);
      } else if (IsCompute(action.kind)) {
        AddCompute(action);
      } else {
        AddSharding(action);
      }
      index += count;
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

  bool IsRemote(const Message& message) const {
    return in_.plan.placement[message.source] !=
           in_.plan.placement[message.destination];
  }

  // How many actions from `index` on go as one group: messages of one peer that
  // are ready at about the same time, and stand side by side in the peer's row
  // too. They then travel at once, in both directions. The peer reaches the
  // same answer.
  int GroupSize(int index) const {
    const Action& first = row_[index];
    if (in_.plan.sends_shapes || !IsMessage(first.kind)) return 1;
    const auto far_end = [&](const Action& action) {
      const Ends& ends = in_.ends[action.message()];
      return IsSend(action.kind) ? ends.recv : ends.send;
    };
    int count = 1;
    for (; index + count < row_.size(); ++count) {
      const Action& next = row_[index + count];
      if (!IsMessage(next.kind) ||
          in_.plan.Peer(next) != in_.plan.Peer(first) ||
          far_end(next) != far_end(first) + count) {
        break;
      }
      const double gap =
          in_.timing.ready[first.message()] - in_.timing.ready[next.message()];
      if (2 * std::abs(gap) > in_.timing.comm) break;
    }
    return count;
  }

  // Gives each message a slot with a step of `kind`, and marks them all ready.
  void FillSlots(StepKind kind, absl::Span<const Action> messages) {
    if (messages.empty()) return;
    for (const Action& message : messages) {
      const int slot = BufferOf(message).slot = out_.TakeSlot();
      out_.Add({.kind = kind, .index = slot, .action = message});
    }
    const Mark ready = out_.Record(StreamId::kCompute);
    for (const Action& message : messages) BufferOf(message).ready = ready;
  }

  // Allocates for every receive that has at most `computes` compute actions
  // before it.
  void AllocateAhead(int computes) {
    scratch_.clear();
    for (; lookahead_ < row_.size(); ++lookahead_) {
      const Action& action = row_[lookahead_];
      if (IsCompute(action.kind)) {
        if (computes_in_lookahead_ == computes) break;
        ++computes_in_lookahead_;
      } else if (IsRecv(action.kind)) {
        scratch_.push_back(action);
      }
    }
    FillSlots(StepKind::kAllocate, scratch_);
  }

  void AddGroup(int first, int count) {
    const absl::Span<const Action> group(&row_[first], count);
    if (in_.plan.sends_shapes) {
      out_.Add({.kind = StepKind::kShapes,
                .stream = StreamId::kComm,
                .action = group[0]});
      if (IsRecv(group[0].kind)) FillSlots(StepKind::kAllocate, group);
    } else if (num_computed_ == 0) {
      AllocateAhead(0);
    }
    Mark ready;
    for (const Action& action : group) {
      ready = Later(ready, BufferOf(action).ready);
    }
    out_.WaitFor(ready);
    for (const Action& action : group) {
      out_.Add({.kind = StepKind::kTransfer,
                .stream = StreamId::kComm,
                .group_continues = &action != &group.back(),
                .index = BufferOf(action).slot,
                .action = action});
    }
    const Mark done = out_.Record(StreamId::kComm);
    for (const Action& action : group) {
      BufferOf(action).done = done;
      if (IsSend(action.kind)) sent_.emplace_back(num_computed_, action);
    }
  }

  // The comm stream runs in order, so one wait covers these and `also`.
  void ReleaseSendsPostedBy(int num_computed, Mark also = {}) {
    const auto end = std::ranges::find_if(
        sent_, [&](const auto& sent) { return sent.first > num_computed; });
    if (end != sent_.begin())
      also = Later(also, BufferOf(std::prev(end)->second).done);
    out_.WaitFor(also);
    for (auto sent = sent_.begin(); sent != end; ++sent)
      out_.Release(BufferOf(sent->second).slot, sent->second);
    sent_.erase(sent_.begin(), end);
  }

  void AddCompute(const Action& action) {
    if (!in_.plan.sends_shapes) AllocateAhead(num_computed_ + kReceiveLead);
    Mark inputs;
    in_.graph.ForEachInput(action, [&](const Message& message) {
      if (IsRemote(message))
        inputs = Later(inputs, BufferOf(Action::Recv(message)).done);
    });
    ReleaseSendsPostedBy(num_computed_ - kSendSlack, inputs);
    out_.Add({.kind = StepKind::kCompute, .action = action});
    ++num_computed_;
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
    out_.Add({.kind = StepKind::kCompute, .action = action});
    const int collective = in_.gradient_collective[action.stage];
    if (action.kind != ActionKind::kReduceGrad || collective == kNone) return;
    const bool started = std::ranges::any_of(
        started_, [&](const auto& s) { return s.first == collective; });
    if (!started)
      started_.emplace_back(collective, StartCollective(collective));
  }

  Mark StartCollective(int index) {
    out_.Add({.kind = StepKind::kPrepare, .index = index});
    out_.WaitFor(out_.Record(StreamId::kCompute));
    out_.Add({.kind = StepKind::kAllReduce,
              .stream = StreamId::kComm,
              .index = index});
    return out_.Record(StreamId::kComm);
  }

  void FinishCollective(int index, Mark done) {
    out_.WaitFor(done);
    out_.Add({.kind = StepKind::kFinish, .index = index});
  }

  void AddClosingCollectives() {
    for (const auto& [index, done] : started_) FinishCollective(index, done);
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
  // By index in the row.
  std::vector<Buffer> buffers_;
  StepWriter out_;
  int num_computed_ = 0;
  // Every receive before this index of the row has its buffer.
  int lookahead_ = 0;
  int computes_in_lookahead_ = 0;
  // Sends that still hold a slot, each with `num_computed_` as it was posted.
  std::vector<std::pair<int, Action>> sent_;
  std::vector<std::pair<int, Mark>> started_;
  std::vector<Action> scratch_;
};

}  // namespace

Plan AssignStreams(const Schedule& placed, const Timing& timing,
                   std::vector<Collective> collectives, bool send_shapes) {
  Plan plan{.name = placed.name,
            .num_microbatches = placed.num_microbatches,
            .placement = placed.placement,
            .skips = placed.skips,
            .sends_shapes = send_shapes,
            .collectives = std::move(collectives)};
  Inputs inputs{placed,
                timing,
                plan,
                StageGraph(placed),
                MessageTable<Ends>(placed, {}),
                std::vector<int>(placed.num_stages(), kNone)};
  size_t size = 0;
  for (const std::vector<Action>& row : placed.rows) size += row.size();
  ForEachRank(placed.num_ranks(), size, [&](int rank) {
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
