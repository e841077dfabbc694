// How long each action takes, and how it changes a rank's memory.

#ifndef PIPELOOM_IR_COSTS_H_
#define PIPELOOM_IR_COSTS_H_

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/ir/action.h"
#include "pipeloom/ir/schedule.h"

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
  // Makes a list one entry longer, and one number a list of just `value`.
  void Append(double value) {
    if (std::exchange(uniform_, false)) values_.clear();
    values_.push_back(value);
  }
  bool is_zero() const {
    return std::ranges::all_of(values_, [](double v) { return v == 0; });
  }

  friend bool operator==(const PerStage&, const PerStage&) = default;

 private:
  std::vector<double> values_;
  bool uniform_ = false;
};

// Times and memory are in any one unit each. A part that is not known is zero.
struct Costs {
  PerStage forward = 1.0;
  PerStage backward_input = 1.0;
  PerStage backward_weight = 1.0;
  // The delay between stages on different ranks, whatever a message's size.
  double comm = 0.0;
  // Memory changes when F starts, and when I and W end. A real block needs
  // nearly all of its activations for W.
  PerStage memory_forward = 1.0;
  PerStage memory_input = 0.0;
  PerStage memory_weight = -1.0;

  // How far a pass rises above the higher of the levels before and after it.
  PerStage transient_forward = 0.0;
  PerStage transient_input = 0.0;
  PerStage transient_weight = 0.0;
  // How far a B rises above the level before it. Zero means as an I and a W do.
  PerStage transient_backward = 0.0;

  // What a stage holds all the time.
  PerStage weights = 0.0;
  PerStage gradients = 0.0;
  PerStage optimizer_state = 0.0;
  // As much of those three as is a copy of the first stage's, and so takes no
  // room on that stage's rank.
  PerStage tied_copy = 0.0;
  // If such a copy is on another rank, both spend this long on summing its
  // gradients, before their optimisers run.
  double tied_exchange = 0.0;

  // The optimiser runs after the last action. What it takes meanwhile is the
  // largest of the first, for one weight at a time, and the sum of the second.
  PerStage optimizer_step = 0.0;
  PerStage transient_optimizer = 0.0;
  PerStage transient_optimizer_summed = 0.0;

  // The size of what a stage hands on, and of the gradient that comes back.
  PerStage boundary = 0.0;
  // Memory in unit time. Zero means that a message's size adds no delay.
  double bandwidth = 0.0;
  // Each node has this many consecutive ranks, or all if it is zero. Between
  // nodes, zero stands for the value within one.
  int ranks_per_node = 0;
  double comm_between_nodes = 0.0;
  double bandwidth_between_nodes = 0.0;
  // The time that sending or receiving a message takes from its rank.
  double message_overhead = 0.0;
  // The share of a pair's shorter half that runs beside the longer one.
  double overlap = 0.0;

  // The time of one OFFLOAD or RELOAD, which moves `memory_forward`.
  PerStage offload = 0.0;

  // Whether the units are milliseconds and bytes.
  bool has_units = false;

  // B costs I plus W. Messages, copies and sharding actions take none of a
  // rank's time; see WithMessageOverhead().
  double Duration(const Action& action) const {
    double total = 0, last = 0;
    ForEachPart(action, [&](const Action& part) {
      const bool both = part.kind == ActionKind::kBackward;
      last = total;
      if (part.kind == ActionKind::kForward) total += forward[part.stage];
      if (both || part.kind == ActionKind::kBackwardInput)
        total += backward_input[part.stage];
      if (both || part.kind == ActionKind::kBackwardWeight)
        total += backward_weight[part.stage];
    });
    return total - overlap * std::min(last, total - last);
  }

  // A message on a skip connection has the size of its source's boundary.
  double Size(const Message& message) const {
    return boundary[std::min(message.source, message.destination)];
  }

  // From a message's departure to its arrival on another rank.
  double Delay(const Message& message,
               const std::vector<int>& placement) const {
    const bool far = ranks_per_node > 0 &&
                     placement[message.source] / ranks_per_node !=
                         placement[message.destination] / ranks_per_node;
    const double speed = far && bandwidth_between_nodes > 0
                             ? bandwidth_between_nodes
                             : bandwidth;
    return (far && comm_between_nodes > 0 ? comm_between_nodes : comm) +
           (speed > 0 ? Size(message) / speed : 0);
  }

  friend bool operator==(const Costs&, const Costs&) = default;
};

enum class Measure {
  kTime,
  // Of a rank's memory, up or down.
  kChange,
  // Memory that adds up over a stage's layers.
  kHeld,
  // Memory that does not.
  kPassing,
};

// One of the fields of Costs that may differ by stage, with its key in a file.
struct CostField {
  const char* key;
  PerStage Costs::* member;
  Measure measure;
  // The first version of the format that has it.
  int version = 2;
};

inline constexpr CostField kCostFields[] = {
    {"forward", &Costs::forward, Measure::kTime, 1},
    {"backward_input", &Costs::backward_input, Measure::kTime, 1},
    {"backward_weight", &Costs::backward_weight, Measure::kTime, 1},
    {"memory_forward", &Costs::memory_forward, Measure::kChange, 1},
    {"memory_input", &Costs::memory_input, Measure::kChange, 1},
    {"memory_weight", &Costs::memory_weight, Measure::kChange, 1},
    {"transient_forward", &Costs::transient_forward, Measure::kPassing},
    {"transient_input", &Costs::transient_input, Measure::kPassing},
    {"transient_weight", &Costs::transient_weight, Measure::kPassing},
    {"transient_backward", &Costs::transient_backward, Measure::kPassing},
    {"weights", &Costs::weights, Measure::kHeld},
    {"gradients", &Costs::gradients, Measure::kHeld},
    {"optimizer_state", &Costs::optimizer_state, Measure::kHeld},
    {"tied_copy", &Costs::tied_copy, Measure::kHeld},
    {"optimizer_step", &Costs::optimizer_step, Measure::kTime},
    {"transient_optimizer", &Costs::transient_optimizer, Measure::kPassing},
    {"transient_optimizer_summed", &Costs::transient_optimizer_summed,
     Measure::kHeld},
    {"boundary", &Costs::boundary, Measure::kPassing},
    {"offload", &Costs::offload, Measure::kTime}};

// The same costs, with each message's overhead moved into the F or I that takes
// or gives it. They must fit `placement`, as must `graph`.
Costs WithMessageOverhead(Costs costs, const std::vector<int>& placement,
                          const StageGraph& graph);

// The time of each rank's optimiser step, and of its `tied_exchange`.
std::vector<double> OptimizerSteps(const Costs& costs,
                                   const std::vector<int>& placement,
                                   int num_ranks);

// Returns InvalidArgument, naming the key and the stage, for a negative time
// or size, a value that is not finite, or a list whose length is not
// `num_stages`.
absl::Status CheckCosts(const Costs& costs, int num_stages);

// The costs of the same model in `to` equal stages, where `costs` fit `from`.
Costs SpreadCosts(const Costs& costs, int from, int to);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_COSTS_H_
