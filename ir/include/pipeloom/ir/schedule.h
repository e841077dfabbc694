// The Schedule: where each stage lives, and the order of each rank's work.

#ifndef PIPELOOM_IR_SCHEDULE_H_
#define PIPELOOM_IR_SCHEDULE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "pipeloom/ir/action.h"

namespace pipeloom {

// Stage `source` also feeds stage `destination`, which is past its neighbour.
struct Skip {
  int source = 0;
  int destination = 0;

  friend constexpr auto operator<=>(const Skip&, const Skip&) = default;
};

// A place in a schedule: rows[rank][index].
struct ActionRef {
  int rank = kNone;
  int index = kNone;

  friend constexpr auto operator<=>(const ActionRef&,
                                    const ActionRef&) = default;
};

// A plain value. It may be invalid: Verify() in verifier.h decides.
struct Schedule {
  // A label for people, such as "1f1b:p=4,m=8". It changes no behaviour.
  std::string name;
  int num_microbatches = 0;
  // The rank of each stage.
  std::vector<int> placement;
  // Edges beyond the chain 0, 1, 2, ...
  std::vector<Skip> skips;
  // For each rank, its actions in the order that it issues them.
  std::vector<std::vector<Action>> rows;

  int num_ranks() const { return static_cast<int>(rows.size()); }
  int num_stages() const { return static_cast<int>(placement.size()); }
  const Action& at(ActionRef ref) const { return rows[ref.rank][ref.index]; }

  // Compares everything but the name.
  friend bool operator==(const Schedule& a, const Schedule& b) {
    return a.num_microbatches == b.num_microbatches &&
           a.placement == b.placement && a.skips == b.skips && a.rows == b.rows;
  }
};

// The stages that `placement` puts on `rank`, in ascending order.
std::vector<int> StagesOfRank(const std::vector<int>& placement, int rank);

int64_t CountActions(const Schedule& schedule);
bool HasMessages(const Schedule& schedule);
bool HasCopies(const Schedule& schedule);
// Whether it holds no messages, copies or sharding actions.
bool IsAllCompute(const Schedule& schedule);
// False for a forward-only schedule.
bool HasBackward(const Schedule& schedule);
// The same schedule with no SEND and no RECV.
Schedule WithoutMessages(Schedule schedule);

// Answers "who feeds this stage": the chain, plus skip connections.
class StageGraph {
 public:
  // Each skip must join two of the `num_stages` stages.
  StageGraph(int num_stages, const std::vector<Skip>& skips);
  explicit StageGraph(const Schedule& schedule)
      : StageGraph(schedule.num_stages(), schedule.skips) {}

  // The neighbour comes first; the ends of skips follow in ascending order.
  const std::vector<int>& producers(int stage) const {
    return producers_[stage];
  }
  const std::vector<int>& consumers(int stage) const {
    return consumers_[stage];
  }

  // Edges are numbered densely, for tables indexed by message. The two
  // directions of an edge get different numbers. Returns kNone for no edge.
  int num_edges() const {
    return 2 * (links_ + static_cast<int>(skips_.size()));
  }
  int EdgeIndex(int source, int destination) const {
    const bool backward = destination < source;
    const int first = backward ? destination : source;
    const int last = backward ? source : destination;
    if (first < 0 || last > links_) return kNone;
    const int edge = last - first == 1 ? first : FindSkip({first, last});
    return edge == kNone ? kNone : 2 * edge + backward;
  }

  // Call `visit(Message)` on what a compute action takes from, or hands to,
  // other stages, whichever ranks those are on.
  template <typename Visitor>
  void ForEachInput(const Action& action, Visitor&& visit) const {
    ForEachPart(action, [&](const Action& part) {
      if (!HasBoundary(part)) return;
      const bool forward = part.kind == ActionKind::kForward;
      for (int other : (forward ? producers_ : consumers_)[part.stage]) {
        visit(Message{other, part.stage, part.microbatch});
      }
    });
  }
  template <typename Visitor>
  void ForEachOutput(const Action& action, Visitor&& visit) const {
    ForEachPart(action, [&](const Action& part) {
      if (!HasBoundary(part)) return;
      const bool forward = part.kind == ActionKind::kForward;
      for (int other : (forward ? consumers_ : producers_)[part.stage]) {
        visit(Message{part.stage, other, part.microbatch});
      }
    });
  }

 private:
  static bool HasBoundary(const Action& part) {
    return IsCompute(part.kind) && part.kind != ActionKind::kBackwardWeight;
  }
  // Skips are numbered after the chain's links.
  int FindSkip(Skip skip) const;

  std::vector<std::vector<int>> producers_;
  std::vector<std::vector<int>> consumers_;
  // Of the chain: one fewer than its stages.
  int links_;
  // Sorted.
  std::vector<Skip> skips_;
};

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SCHEDULE_H_
