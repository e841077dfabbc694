// Without tags, the k-th send from one rank to another meets the k-th receive.

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "ir/src/verify/checks.h"

namespace pipeloom::verify {
namespace {

// One rank's sends to one peer, or its receives from one.
struct Channel {
  int rank = kNone;
  int count = 0;
  // One past the furthest receive that the sends so far were meant for. Where
  // that equals `count`, both ends agree again, and a new fault is no echo.
  int reach = 0;
};

class Matcher {
 public:
  Matcher(Context& context, Queues queues)
      : context_(context),
        index_(context.index),
        queues_(queues),
        position_(index_.size(), kNone) {}

  bool Run() {
    ForEachEnd(IsRecv, [&](int recv, int, Channel& channel) {
      position_[recv] = channel.count++;
    });
    bool matched = true;
    ForEachEnd(IsSend, [&](int send, int recv, Channel& channel) {
      if (position_[recv] != channel.count && channel.reach == channel.count) {
        matched = false;
        context_.errors.Add([&] { return Explain(send, recv, channel.count); });
      }
      channel.reach = std::max(channel.reach, position_[recv] + 1);
      ++channel.count;
    });
    return matched;
  }

 private:
  int ChannelOf(const Action& end) const {
    return 2 * context_.schedule().placement[end.other_stage] +
           (queues_ == Queues::kDirection && end.message().is_forward());
  }

  template <typename Visitor>
  void ForEachEnd(bool (*wanted)(ActionKind), Visitor&& visit) {
    std::vector<Channel> channels(2 * context_.schedule().rows.size());
    index_.ForEachAction([&](const Action& action, ActionRef at, int node) {
      if (!wanted(action.kind) || context_.suspect[node]) return;
      const int other_end = index_.OtherEnd(action);
      if (!context_.sound(other_end)) return;
      Channel& channel = channels[ChannelOf(action)];
      if (channel.rank != at.rank) channel = {.rank = at.rank};
      visit(node, other_end, channel);
    });
  }

  Diagnostic Explain(int send, int own_recv, int position) const {
    const int channel = ChannelOf(index_.action(own_recv));
    int met = own_recv;
    while (position_[met] != position ||
           ChannelOf(index_.action(met)) != channel) {
      --met;
    }
    const int receiver = index_.ref(met).rank;
    return {
        .code = DiagnosticCode::kMessageMismatch,
        .message = absl::StrFormat(
            "%s meets %s on rank %d instead of %s; messages match by position, "
            "so NCCL would deliver the wrong tensor and say nothing",
            context_.Name(send), context_.Name(met), receiver,
            context_.Name(own_recv)),
        .at = index_.ref(send),
        .notes = {{absl::StrFormat("rank %d posts %s first", receiver,
                                   context_.Name(met)),
                   index_.ref(met)},
                  context_.Here(own_recv)}};
  }

  Context& context_;
  const ActionIndex& index_;
  const Queues queues_;
  // For each receive, its place in its channel.
  std::vector<int> position_;
};

}  // namespace

bool CheckMatching(Context& context, Queues queues) {
  return queues == Queues::kNone || !context.index.has_messages() ||
         Matcher(context, queues).Run();
}

}  // namespace pipeloom::verify
