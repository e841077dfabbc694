// Turns a knot of the dependency graph into the wait cycle that a hung job
// would show.
//
// Once all that a knot waits for has run, some of its nodes wait only for
// other ranks. Those are where the ranks are stuck. The rest stand behind one
// of them. A cycle's length is its number of hops from rank to rank.

#include <algorithm>
#include <cstdint>
#include <deque>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/src/verify/checks.h"

namespace pipeloom::verify {
namespace {

constexpr int kFar = std::numeric_limits<int>::max();
// The most hops that a diagnostic spells out.
constexpr int kShownHops = 16;

struct Hop {
  int stuck;    // an action that cannot end
  int awaited;  // what it waits for, on another rank
};

class CycleFinder {
 public:
  // Members are numbered by their place in `knot`. `member_of` has room for
  // every node; what it holds for other knots does no harm.
  CycleFinder(const ActionIndex& index, const DependencyGraph& graph,
              const std::vector<int>& knot, std::vector<int>& member_of)
      : index_(index),
        graph_(graph),
        knot_(knot),
        member_of_(member_of),
        stuck_(knot.size(), true),
        hops_(knot.size(), kFar),
        parent_(knot.size()) {
    for (int member = 0; member < knot.size(); ++member)
      member_of[knot[member]] = member;
    for (int member = 0; member < knot.size(); ++member) {
      ForEachAwaited(member, [&](int, bool local) {
        if (local) stuck_[member] = false;
      });
    }
  }

  // Searches from every stuck node, unless that would take more than linear
  // time on a huge knot; the cycle is then the shortest that was seen.
  std::vector<Hop> Shortest() {
    const int64_t budget = 8 * static_cast<int64_t>(knot_.size()) + 1'000'000;
    SearchFrom(AnyStuckOnACycle());
    for (int start = 0; start < knot_.size(); ++start) {
      if (best_.size() == 2 || work_ > budget) break;
      if (stuck_[start]) SearchFrom(start);
    }
    std::ranges::rotate(best_,
                        std::ranges::min_element(best_, {}, &Hop::stuck));
    return best_;
  }

 private:
  template <typename Visitor>
  void ForEachAwaited(int member, Visitor&& visit) const {
    const int rank = index_.ref(knot_[member]).rank;
    for (int node : graph_.waits_for(knot_[member])) {
      const int other = member_of_[node];
      if (other < knot_.size() && knot_[other] == node)
        visit(other, index_.OnRank(node, rank));
    }
  }

  // Like ForEachAwaited, but only a stuck node leads to another rank.
  template <typename Visitor>
  void ForEachStep(int member, Visitor&& visit) const {
    ForEachAwaited(member, [&](int other, bool local) {
      if (local || stuck_[member]) visit(other);
    });
  }

  // Every member has a step, so a walk must come round.
  int AnyStuckOnACycle() const {
    std::vector<bool> seen(knot_.size());
    int member = 0;
    while (!seen[member] || !stuck_[member]) {
      seen[member] = true;
      ForEachStep(member, [&](int other) { member = other; });
    }
    return member;
  }

  // Breadth-first, where only steps between ranks count.
  void SearchFrom(int start) {
    std::vector<int> touched;
    std::deque<int> queue;
    const int limit = best_.empty() ? kFar : static_cast<int>(best_.size());
    const auto expand = [&](int member, int hops) {
      hops += stuck_[member];
      ForEachStep(member, [&](int other) {
        ++work_;
        if (hops >= std::min(limit, hops_[other])) return;
        hops_[other] = hops;
        parent_[other] = member;
        touched.push_back(other);
        stuck_[member] ? queue.push_back(other) : queue.push_front(other);
      });
    };
    expand(start, 0);
    while (!queue.empty() && queue.front() != start) {
      const int member = queue.front();
      queue.pop_front();
      expand(member, hops_[member]);
    }
    if (!queue.empty()) KeepCycleThrough(start);
    for (int member : touched) hops_[member] = kFar;
  }

  void KeepCycleThrough(int start) {
    best_.clear();
    int member = start;
    do {
      const int before = parent_[member];
      if (stuck_[before]) {
        // Whoever waits for a message waits at its end on their own rank.
        const Action& awaited = index_.action(knot_[member]);
        best_.push_back(
            {IsMessage(awaited.kind) ? index_.OtherEnd(awaited) : knot_[before],
             knot_[member]});
      }
      member = before;
    } while (member != start);
    std::ranges::reverse(best_);
  }

  const ActionIndex& index_;
  const DependencyGraph& graph_;
  const std::vector<int>& knot_;
  const std::vector<int>& member_of_;
  std::vector<bool> stuck_;
  std::vector<int> hops_;
  std::vector<int> parent_;
  std::vector<Hop> best_;
  int64_t work_ = 0;
};

Diagnostic Explain(const Context& context, const std::vector<Hop>& hops) {
  const ActionIndex& index = context.index;
  Diagnostic fault{.code = DiagnosticCode::kDeadlock,
                   .at = index.ref(hops[0].stuck)};
  std::vector<std::string> names;
  for (int i = 0; i < hops.size(); ++i) {
    const auto [stuck, awaited] = hops[i];
    const int next = hops[(i + 1) % hops.size()].stuck;
    fault.cycle.push_back(index.ref(stuck));
    if (awaited != next) fault.cycle.push_back(index.ref(awaited));
    if (i >= kShownHops) continue;
    const int rank = index.ref(stuck).rank;
    names.push_back(absl::StrCat(context.Name(stuck), " on rank ", rank));
    fault.notes.push_back(
        {absl::StrFormat("rank %d is stuck at %s, waiting for rank %d's %s%s",
                         rank, context.Name(stuck), index.ref(awaited).rank,
                         context.Name(awaited),
                         awaited == next ? ""
                                         : ", which cannot start until " +
                                               context.Name(next) + " ends"),
         index.ref(stuck)});
  }
  if (hops.size() > kShownHops) {
    fault.notes.push_back({absl::StrFormat("%d more waits close the cycle",
                                           hops.size() - kShownHops)});
  }
  if (hops.size() > 4) {
    names.resize(3);
    names.push_back(absl::StrCat(hops.size() - 3, " more"));
  }
  fault.message = absl::StrFormat(
      "deadlock: %s and %s wait for each other",
      absl::StrJoin(names.begin(), names.end() - 1, ", "), names.back());
  return fault;
}

}  // namespace

void ReportDeadlocks(Context& context, const DependencyGraph& graph,
                     const std::vector<std::vector<int>>& knots) {
  std::vector<int> member_of(knots.empty() ? 0 : graph.size());
  for (const std::vector<int>& knot : knots) {
    context.errors.Add([&] {
      return Explain(
          context,
          CycleFinder(context.index, graph, knot, member_of).Shortest());
    });
  }
}

}  // namespace pipeloom::verify
