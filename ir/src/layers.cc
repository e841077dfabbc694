#include "pipeloom/ir/layers.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/src/formats/stated_costs.h"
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

}  // namespace

absl::Status CheckLayerCosts(const LayerCosts& layers) {
  if (layers.num_layers < 1 || layers.num_layers > kMaxLayers) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there are %d layers, where 1 to %d are needed; give \"layers\", or a "
        "list with a cost for each",
        layers.num_layers, kMaxLayers));
  }
  for (const auto& [key, field] : formats::kCostFields) {
    PIPELOOM_RETURN_IF_ERROR(CheckLayerValues(
        key, layers.costs.*field, layers.num_layers,
        /*may_be_negative=*/std::string_view(key).starts_with("memory")));
  }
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

Costs StageCosts(const LayerCosts& layers, const LayerSplit& split) {
  const auto sums = [&](const PerStage& field) {
    std::vector<double> totals(split.num_stages());
    for (int stage = 0; stage < split.num_stages(); ++stage) {
      const LayerRange& range = split.stages[stage];
      for (int i = range.begin; i < range.end; ++i) totals[stage] += field[i];
    }
    return totals;
  };
  const Costs& costs = layers.costs;
  std::vector<double> forward = sums(costs.forward);
  std::vector<double> input = sums(costs.backward_input);
  std::vector<double> memory_forward = sums(costs.memory_forward);
  std::vector<double> memory_input = sums(costs.memory_input);
  std::vector<double> memory_weight = sums(costs.memory_weight);
  for (int stage = 0; stage < split.num_stages(); ++stage) {
    if (!split.stages[stage].recompute) continue;
    const double kept =
        layers.knows_checkpoints()
            ? layers.memory_checkpoint[split.stages[stage].begin]
            : memory_forward[stage];
    input[stage] += forward[stage];
    // What I frees would hide the peak that comes before it.
    const double freed = std::min(0.0, memory_input[stage]);
    memory_weight[stage] += freed;
    memory_input[stage] += memory_forward[stage] - kept - freed;
    memory_forward[stage] = kept;
  }
  return {.forward = std::move(forward),
          .backward_input = std::move(input),
          .backward_weight = sums(costs.backward_weight),
          .comm = costs.comm,
          .memory_forward = std::move(memory_forward),
          .memory_input = std::move(memory_input),
          .memory_weight = std::move(memory_weight)};
}

}  // namespace pipeloom
