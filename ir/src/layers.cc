#include "pipeloom/ir/layers.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace {

// Small enough that the sum over a stage passes CheckCosts().
constexpr double kLargestLayerCost = 1e90;

absl::Status CheckLayerValues(const char* key, const PerStage& field,
                              int num_layers, bool may_be_negative) {
  const std::vector<double>& values = field.values();
  if (!field.uniform() && values.size() != num_layers) {
    return absl::InvalidArgumentError(
        absl::StrFormat("\"%s\" has %d entries, but there are %d layers", key,
                        values.size(), num_layers));
  }
  for (int layer = 0; layer < values.size(); ++layer) {
    const double value = values[layer];
    const char* fault = nullptr;
    if (value < 0 && !may_be_negative) fault = "negative";
    if (std::abs(value) > kLargestLayerCost) fault = "too large";
    if (!std::isfinite(value)) fault = "not finite";
    if (fault == nullptr) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("\"", key, "\"",
                     field.uniform() ? "" : absl::StrCat(" of layer ", layer),
                     " is ", value, ", which is ", fault));
  }
  return absl::OkStatus();
}

absl::Status CheckKinds(const LayerCosts& layers) {
  const std::string& kinds = layers.kinds;
  const size_t heads = kinds.find_first_not_of('t', 1);
  if (kinds.empty() || (kinds.size() == layers.num_layers &&
                        kinds.front() == 'E' && kinds.back() == 'L' &&
                        kinds.find_first_not_of('m', heads) ==
                            kinds.find_last_not_of('L') + 1)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("\"kinds\" must have a letter for each of the %d layers: "
                      "E, any t, any m, "
                      "and one L or more",
                      layers.num_layers));
}

// A pass over a stage's layers: its change of memory, and its highest level.
struct Climb {
  void Add(double step, double transient) {
    top = std::max(top, change + std::max(step, 0.0) + transient);
    change += step;
  }
  double transient() const {
    return std::max(0.0, top - std::max(change, 0.0));
  }

  double change = 0;
  double top = 0;
};

struct StagePasses {
  Climb forward, input, weight, whole;
};

// The first stage's input needs no gradient, so all its backward is in W. Costs
// that know nothing of a whole backward keep their halves.
bool LeavesAllToWeight(const Costs& costs, const LayerRange& range) {
  return range.begin == 0 && costs.backward_input[0] == 0 &&
         costs.transient_backward[0] > 0;
}

StagePasses PassesOf(const LayerCosts& layers, const LayerRange& range) {
  const Costs& costs = layers.costs;
  const auto shared = [&](int layer) {
    return layer > range.begin && layer < range.end
               ? layers.memory_shared[layer]
               : 0;
  };
  StagePasses passes;
  for (int i = range.begin; i < range.end; ++i) {
    passes.forward.Add(costs.memory_forward[i] - shared(i),
                       costs.transient_forward[i]);
  }
  for (int i = range.end - 1; i >= range.begin; --i) {
    const double input = costs.memory_input[i], weight = costs.memory_weight[i];
    passes.input.Add(input + shared(i + 1), costs.transient_input[i]);
    passes.weight.Add(weight, costs.transient_weight[i]);
    if (costs.transient_backward[i] > 0)
      passes.whole.Add(input + weight + shared(i), costs.transient_backward[i]);
    else
      passes.whole.change += input + weight + shared(i);
  }
  if (range.begin < range.end && LeavesAllToWeight(costs, range)) {
    const double gradient = costs.boundary[range.end - 1];
    passes.input = {gradient, gradient};
    passes.weight = {passes.whole.change - gradient,
                     std::max(0.0, passes.whole.top - gradient)};
  }
  if (!range.recompute || range.begin == range.end) return passes;
  const double all = passes.forward.change;
  const double loss = range.end == layers.num_layers ? layers.memory_loss : 0;
  const double kept = layers.knows_checkpoints()
                          ? layers.memory_checkpoint[range.begin] + loss
                          : all;
  // The first forward records its graph too, and then drops it. The loss's
  // backward comes before the second.
  const double again = passes.forward.top - kept;
  for (Climb* backward : {&passes.input, &passes.whole}) {
    if (backward == &passes.whole && backward->top == 0) continue;
    backward->top =
        std::max({backward->top, again, all - kept + backward->top - loss});
    backward->change += all - kept;
    backward->top = std::max(backward->top, backward->change);
  }
  passes.forward = {kept, std::max(kept, passes.forward.top)};
  return passes;
}

}  // namespace

absl::Status CheckLayerCosts(const LayerCosts& layers) {
  if (layers.num_layers < 1 || layers.num_layers > kMaxLayers) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there are %d layers, where 1 to %d are needed; give \"layers\", or a "
        "list with a cost for each",
        layers.num_layers, kMaxLayers));
  }
  for (const CostField& field : kCostFields) {
    PIPELOOM_RETURN_IF_ERROR(CheckLayerValues(
        field.key, layers.costs.*field.member, layers.num_layers,
        /*may_be_negative=*/field.measure == Measure::kChange));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckLayerValues(
      "memory_shared", layers.memory_shared, layers.num_layers, false));
  PIPELOOM_RETURN_IF_ERROR(
      CheckLayerValues("memory_loss", layers.memory_loss, 1, false));
  for (int layer = 0; layer < layers.num_layers; ++layer) {
    const double kept = std::max(0.0, layers.costs.memory_forward[layer]);
    const bool is_last = layer + 1 == layers.num_layers;
    const bool of_loss = is_last && layers.memory_loss > kept;
    if (!of_loss && layers.memory_shared[layer] <= kept) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "\"%s\" is more than \"memory_forward\" of layer %d, of which it is a "
        "part",
        of_loss ? "memory_loss" : "memory_shared", layer));
  }
  PIPELOOM_RETURN_IF_ERROR(CheckKinds(layers));
  if (layers.knows_checkpoints()) {
    PIPELOOM_RETURN_IF_ERROR(
        CheckLayerValues("memory_checkpoint", layers.memory_checkpoint,
                         layers.num_layers, /*may_be_negative=*/false));
  }
  return CheckCosts(layers.costs, layers.num_layers);
}

absl::Status CheckLayerSplit(const LayerSplit& split) {
  if (split.stages.empty()) {
    return absl::InvalidArgumentError("there are no stages");
  }
  int next = 0;
  for (int stage = 0; stage < split.num_stages(); ++stage) {
    const LayerRange& range = split.stages[stage];
    if (range.begin != next || range.end <= range.begin) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "stage %d has begin %d and end %d; it must begin at layer %d and end "
          "after that",
          stage, range.begin, range.end, next));
    }
    next = range.end;
  }
  return absl::OkStatus();
}

LayerSplit EvenSplit(int num_layers, int num_stages) {
  LayerSplit split;
  for (int stage = 0; stage < num_stages; ++stage) {
    const int begin = split.num_layers();
    const int count = (num_layers + num_stages - 1 - stage) / num_stages;
    split.stages.push_back({begin, begin + count});
  }
  return split;
}

LayerSplit UsualSplit(const LayerCosts& layers, int num_stages) {
  const int blocks = static_cast<int>(std::ranges::count(layers.kinds, 't'));
  if (blocks == 0 || blocks % num_stages != 0)
    return EvenSplit(layers.num_layers, num_stages);
  LayerSplit split = EvenSplit(blocks, num_stages);
  for (LayerRange& range : split.stages)
    range = {range.begin + (range.begin > 0), range.end + 1};
  split.stages.back().end = layers.num_layers;
  return split;
}

Costs StageCosts(const LayerCosts& layers, const LayerSplit& split) {
  const Costs& costs = layers.costs;
  const auto each_stage = [&](const auto& value) {
    std::vector<double> values(split.num_stages());
    for (int stage = 0; stage < split.num_stages(); ++stage)
      values[stage] = value(stage, split.stages[stage]);
    return values;
  };
  Costs stages = costs;
  for (const CostField& field : kCostFields) {
    const PerStage& cost = costs.*field.member;
    stages.*field.member = 0.0;
    if (field.measure == Measure::kChange ||
        (field.version > 1 && cost.is_zero()))
      continue;
    stages.*field.member = each_stage([&](int, const LayerRange& range) {
      double joined = 0;
      for (int i = range.begin; i < range.end; ++i) {
        joined = field.measure == Measure::kPassing ? std::max(joined, cost[i])
                                                    : joined + cost[i];
      }
      return joined;
    });
  }
  if (!costs.boundary.is_zero()) {
    stages.boundary = each_stage([&](int, const LayerRange& range) {
      return range.end > 0 ? costs.boundary[range.end - 1] : 0;
    });
  }
  const PerStage input = stages.backward_input;
  const auto moved = [&](int stage, const LayerRange& range) {
    return LeavesAllToWeight(costs, range) ? input[stage] : 0;
  };
  stages.backward_input = each_stage([&](int stage, const LayerRange& range) {
    return input[stage] - moved(stage, range) +
           (range.recompute ? stages.forward[stage] : 0);
  });
  stages.backward_weight = each_stage([&](int stage, const LayerRange& range) {
    return stages.backward_weight[stage] + moved(stage, range);
  });

  std::vector<StagePasses> passes;
  passes.reserve(split.stages.size());
  for (const LayerRange& range : split.stages)
    passes.push_back(PassesOf(layers, range));
  const auto or_zero = [](const PerStage& values) {
    return values.is_zero() ? PerStage(0.0) : values;
  };
  const auto take = [&](Climb StagePasses::* pass, PerStage& change,
                        PerStage& transient) {
    change = each_stage([&](int s, auto&) { return (passes[s].*pass).change; });
    transient = or_zero(each_stage(
        [&](int s, auto&) { return (passes[s].*pass).transient(); }));
  };
  take(&StagePasses::forward, stages.memory_forward, stages.transient_forward);
  take(&StagePasses::input, stages.memory_input, stages.transient_input);
  take(&StagePasses::weight, stages.memory_weight, stages.transient_weight);
  if (!costs.offload.is_zero()) {
    // A stage may keep less than its layers would, as when it recomputes.
    stages.offload = each_stage([&](int stage, const LayerRange& range) {
      double kept = 0;
      for (int i = range.begin; i < range.end; ++i)
        kept += costs.memory_forward[i];
      return stages.offload[stage] *
             (kept > 0 ? std::max(0.0, stages.memory_forward[stage]) / kept
                       : 1);
    });
  }
  stages.transient_backward =
      or_zero(each_stage([&](int s, auto&) { return passes[s].whole.top; }));
  return stages;
}

absl::StatusOr<Costs> StageCosts(const LayeredModel& model,
                                 const Schedule& schedule) {
  LayerCosts layers = model.layers;
  PIPELOOM_RETURN_IF_ERROR(CheckLayerCosts(layers));
  const int stages = schedule.num_stages();
  if (!model.split && (stages < 1 || stages > layers.num_layers)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d layers cannot be split into the schedule's %d stages",
        layers.num_layers, stages));
  }
  LayerSplit split = model.split ? *model.split : UsualSplit(layers, stages);
  if (split.num_stages() != stages) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the split has %d stages, and the schedule has %d",
                        split.num_stages(), stages));
  }
  if (split.num_layers() != layers.num_layers) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the split covers %d layers, and there are %d",
                        split.num_layers(), layers.num_layers));
  }
  const bool trains = HasBackward(schedule);
  for (LayerRange& range : split.stages) {
    range.recompute = trains && (range.recompute || model.recompute);
    if (range.recompute && !layers.knows_checkpoints()) {
      return absl::InvalidArgumentError(
          "a stage recomputes, and the layers lack \"memory_checkpoint\"");
    }
  }
  if (Costs& costs = layers.costs; !trains && costs.has_units) {
    std::vector<double> passing(layers.num_layers);
    for (int i = 0; i < layers.num_layers; ++i)
      passing[i] = costs.memory_forward[i] + costs.transient_forward[i];
    costs.transient_forward = std::move(passing);
    costs.memory_forward = costs.memory_input = costs.memory_weight = 0.0;
    layers.memory_shared = 0.0;
  }
  return StageCosts(layers, split);
}

}  // namespace pipeloom
