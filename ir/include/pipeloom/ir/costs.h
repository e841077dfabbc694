// How long each action takes, and how it changes a rank's memory.

#ifndef PIPELOOM_IR_COSTS_H_
#define PIPELOOM_IR_COSTS_H_

#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/ir/action.h"

namespace pipeloom {

// One number for all stages, or a list with one for each.
class PerStage {
 public:
  // NOLINTBEGIN(google-explicit-constructor): costs read best as literals.
  PerStage(double value) : values_{value}, uniform_(true) {}
  PerStage(std::vector<double> values) : values_(std::move(values)) {}
  // NOLINTEND(google-explicit-constructor)
  PerStage(std::initializer_list<double> values) : values_(values) {}

  double operator[](int stage) const { return values_[uniform_ ? 0 : stage]; }
  bool uniform() const { return uniform_; }
  const std::vector<double>& values() const { return values_; }

  friend bool operator==(const PerStage&, const PerStage&) = default;

 private:
  std::vector<double> values_;
  bool uniform_ = false;
};

// Times and memory are in any one unit each.
struct Costs {
  PerStage forward = 1.0;
  PerStage backward_input = 1.0;
  PerStage backward_weight = 1.0;
  // The delay between stages on different ranks.
  double comm = 0.0;
  // Memory changes when F starts, and when I and W end. A real block needs
  // nearly all of its activations for W.
  PerStage memory_forward = 1.0;
  PerStage memory_input = 0.0;
  PerStage memory_weight = -1.0;

  // B costs I plus W, and a pair the sum of its halves. Messages and sharding
  // actions take none of a rank's time.
  double Duration(const Action& action) const {
    double total = 0;
    ForEachPart(action, [&](const Action& part) {
      const bool both = part.kind == ActionKind::kBackward;
      if (part.kind == ActionKind::kForward) total += forward[part.stage];
      if (both || part.kind == ActionKind::kBackwardInput)
        total += backward_input[part.stage];
      if (both || part.kind == ActionKind::kBackwardWeight)
        total += backward_weight[part.stage];
    });
    return total;
  }

  friend bool operator==(const Costs&, const Costs&) = default;
};

// Returns InvalidArgument, naming the key and the stage, for a negative time,
// a value that is not finite, or a list whose length is not `num_stages`.
absl::Status CheckCosts(const Costs& costs, int num_stages);

// The costs of the same model in `to` equal stages, where `costs` fit `from`.
Costs SpreadCosts(const Costs& costs, int from, int to);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_COSTS_H_
