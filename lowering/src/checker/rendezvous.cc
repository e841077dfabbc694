// Runs the Plan in the least forgiving way: every step blocks its rank until it
// is done, and nothing is buffered. Real streams and hosts only ever wait for
// less, so a Plan that ends here ends anywhere.

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lowering/src/checker/checks.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

class Rendezvous {
 public:
  Rendezvous(const Plan& plan, bool paired_groups)
      : plan_(plan),
        paired_groups_(paired_groups),
        next_(plan.num_ranks()),
        open_(plan.num_ranks()),
        arrived_(plan.collectives.size()),
        runnable_(plan.num_ranks()) {
    std::iota(runnable_.begin(), runnable_.end(), 0);
  }

  absl::Status Run() {
    while (!runnable_.empty()) {
      const int rank = runnable_.back();
      runnable_.pop_back();
      PIPELOOM_RETURN_IF_ERROR(Advance(rank));
    }
    for (int rank = 0; rank < plan_.num_ranks(); ++rank) {
      if (!open_[rank].empty()) return Deadlock(rank);
    }
    return absl::OkStatus();
  }

 private:
  const PlanStep& step(int rank, int position) const {
    return plan_.ranks[rank].steps[position];
  }

  // Runs `rank` until it blocks or ends.
  absl::Status Advance(int rank) {
    const std::vector<PlanStep>& steps = plan_.ranks[rank].steps;
    int& next = next_[rank];
    while (open_[rank].empty() && next < steps.size()) {
      const StepKind kind = steps[next].kind;
      if (kind == StepKind::kAllReduce) {
        Arrive(rank, next++);
      } else if (kind == StepKind::kTransfer || kind == StepKind::kShapes) {
        do {
          PIPELOOM_RETURN_IF_ERROR(Post(rank, next));
        } while (steps[next++].group_continues);
      } else {
        ++next;
      }
    }
    return absl::OkStatus();
  }

  // Meets the peer's first open call in the other direction, or stays open.
  absl::Status Post(int rank, int position) {
    const PlanStep& mine = step(rank, position);
    const int peer = plan_.Peer(mine.action);
    std::vector<int>& theirs = open_[peer];
    const auto match = std::ranges::find_if(theirs, [&](int open) {
      const PlanStep& other = step(peer, open);
      return other.kind != StepKind::kAllReduce &&
             plan_.Peer(other.action) == rank &&
             IsSend(other.action.kind) != IsSend(mine.action.kind);
    });
    if (match == theirs.end()) {
      open_[rank].push_back(position);
      return absl::OkStatus();
    }
    const PlanStep& other = step(peer, *match);
    if (other.kind != mine.kind ||
        other.action.message() != mine.action.message()) {
      return StepError(plan_, rank, position,
                       absl::StrCat("it meets another message, at ",
                                    DescribeStep(plan_, peer, *match)));
    }
    if ((other.queue == 0) != (mine.queue == 0)) {
      return StepError(plan_, rank, position,
                       absl::StrCat("only one end has a queue for the link: ",
                                    DescribeStep(plan_, peer, *match)));
    }
    if (paired_groups_ && (other.group_continues != mine.group_continues ||
                           (mine.group_continues &&
                            step(peer, *match + 1).action.message() !=
                                step(rank, position + 1).action.message()))) {
      return StepError(plan_, rank, position,
                       absl::StrCat("its group differs from that of ",
                                    DescribeStep(plan_, peer, *match)));
    }
    theirs.erase(match);
    if (theirs.empty()) runnable_.push_back(peer);
    return absl::OkStatus();
  }

  void Arrive(int rank, int position) {
    const int index = step(rank, position).index;
    const std::vector<int>& members = plan_.collectives[index].ranks;
    open_[rank].push_back(position);
    if (++arrived_[index] < members.size()) return;
    for (int member : members) {
      open_[member].clear();
      if (member != rank) runnable_.push_back(member);
    }
  }

  // A rank that the blocked `rank` waits for.
  int Awaited(int rank) const {
    const PlanStep& blocked = step(rank, open_[rank].front());
    if (blocked.kind != StepKind::kAllReduce) return plan_.Peer(blocked.action);
    return *std::ranges::find_if(
        plan_.collectives[blocked.index].ranks, [&](int member) {
          return open_[member].empty() ||
                 step(member, open_[member].front()) != blocked;
        });
  }

  absl::Status Deadlock(int rank) const {
    std::string text = "deadlock:";
    std::vector<bool> seen(plan_.num_ranks());
    while (!seen[rank] && !open_[rank].empty()) {
      seen[rank] = true;
      const int awaited = Awaited(rank);
      absl::StrAppend(&text, "\n  ",
                      DescribeStep(plan_, rank, open_[rank].front()),
                      " waits for rank ", awaited,
                      open_[awaited].empty() ? ", which has ended" : "");
      rank = awaited;
    }
    return absl::InvalidArgumentError(text);
  }

  const Plan& plan_;
  const bool paired_groups_;
  std::vector<int> next_;
  // For each rank, the calls that it is blocked in.
  std::vector<std::vector<int>> open_;
  std::vector<int> arrived_;
  std::vector<int> runnable_;
};

}  // namespace

absl::Status CheckRendezvous(const Plan& plan, bool paired_groups) {
  return Rendezvous(plan, paired_groups).Run();
}

}  // namespace pipeloom::internal
