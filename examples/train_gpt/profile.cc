#include "examples/train_gpt/profile.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "examples/train_gpt/model.h"
#include "examples/train_gpt/progress.h"
#include "pipeloom/executor/profile_layers.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"

namespace gpt {
namespace {

constexpr int kRepeats = 9;

// A figure for each of F, I and W.
using Phases = std::array<double, 3>;

double Sum(const Phases& phases) { return phases[0] + phases[1] + phases[2]; }

// Scales the probes' times, one entry for each layer, to those of the real
// steps. A probe runs alone, with other caches and another heap, so it gives
// only proportions. The output layer's large tensors feel that most, and it
// gets factors of its own from what the other layers leave of its stage's time.
void FitToStages(const pipeloom::LayerSplit& split,
                 const pipeloom::Costs& measured, bool has_pieces,
                 std::vector<Phases>& layers) {
  const int output = static_cast<int>(layers.size()) - 1;
  const auto probed = [&](const pipeloom::LayerRange& range, int end) {
    Phases sum = {};
    for (int layer = range.begin; layer < std::min(range.end, end); ++layer) {
      for (int phase = 0; phase < 3; ++phase)
        sum[phase] += layers[layer][phase];
    }
    if (range.recompute) sum[1] += sum[0];
    return sum;
  };
  const auto real = [&](int stage) {
    return Phases{measured.forward[stage], measured.backward_input[stage],
                  measured.backward_weight[stage]};
  };
  int last = 0;
  while (split.stages[last].end <= output) ++last;
  // The embedding alone is too cheap to set the scale.
  const bool apart = !has_pieces && split.stages[last].begin > 1;
  double real_total = 0;
  double probed_total = 0;
  for (int stage = 0; stage < last + !apart; ++stage) {
    real_total += Sum(real(stage));
    probed_total += Sum(probed(split.stages[stage], output + 1));
  }
  for (Phases& layer : layers) {
    for (double& time : layer) time *= real_total / probed_total;
  }
  if (!apart) return;

  const Phases others = probed(split.stages[last], output);
  Phases& own = layers[output];
  // Beyond these bounds, the difference of two times is taken for noise.
  const auto factor = [](double ratio) { return std::clamp(ratio, 0.25, 4.0); };
  own[0] *= factor((real(last)[0] - others[0]) / own[0]);
  const double forwards = own[0] * (split.stages[last].recompute ? 2 : 1);
  const double backward =
      factor((Sum(real(last)) - Sum(others) - forwards) / (own[1] + own[2]));
  own[1] *= backward;
  own[2] *= backward;
}

// Repeats the second entry, to give one for each layer.
void Stretch(pipeloom::PerStage& cost, int layers) {
  if (cost.uniform()) return;
  std::vector<double> values = cost.values();
  values.insert(values.begin() + 1, layers - values.size(), cost[1]);
  cost = std::move(values);
}

absl::StatusOr<pipeloom::LayerCosts> MeasureLayers(
    const Job& job, const pipeloom::Costs& measured, c10::Device device) {
  using pipeloom::Costs;
  const int count = job.flags.model.num_layers();
  const int blocks = job.flags.model.blocks,
            pieces = job.flags.model.output_pieces;
  const Model model(job.flags.model, device);
  std::vector<pipeloom::Stage> probes;
  for (int index = 0; index < count; ++index) {
    if (index <= 1 || index > blocks)
      probes.push_back({.forward = model.MakeFunction(index)});
  }
  PIPELOOM_ASSIGN_OR_RETURN(
      pipeloom::LayerCosts layers,
      pipeloom::ProfileLayers(
          probes,
          job.corpus.Validation(job.rows / job.flags.data_parallel /
                                    job.schedule.num_microbatches,
                                device),
          model.Loss(), {.device = device, .repeats = kRepeats}));
  layers.num_layers = count;
  layers.kinds = "E" + std::string(blocks, 't') + std::string(pieces, 'L');
  Stretch(layers.memory_checkpoint, count);
  Stretch(layers.memory_shared, count);
  Costs& costs = layers.costs;
  for (const pipeloom::CostField& field : pipeloom::kCostFields)
    Stretch(costs.*field.member, count);

  std::vector<Phases> times(count);
  for (int i = 0; i < count; ++i)
    times[i] = {costs.forward[i], costs.backward_input[i],
                costs.backward_weight[i]};
  FitToStages(job.split, measured, pieces > 1, times);
  costs.forward = costs.backward_input = costs.backward_weight = 0.0;
  costs.optimizer_state = 0.0;
  for (int i = 0; i < count; ++i) {
    costs.forward.Append(times[i][0]);
    costs.backward_input.Append(times[i][1]);
    costs.backward_weight.Append(times[i][2]);
    // AdamW's two running means.
    costs.optimizer_state.Append(2 * costs.weights[i]);
  }
  costs.comm = measured.comm;
  return layers;
}

}  // namespace

std::string PerLayerPath(const std::string& profile) {
  if (pipeloom::IsStream(profile)) return "";
  return std::filesystem::path(profile)
      .replace_extension(".per-layer.json")
      .string();
}

absl::Status WriteProfile(const Job& job, const pipeloom::Costs& measured,
                          c10::Device device) {
  const std::string& stages = job.flags.profile;
  const std::string layers = PerLayerPath(stages);
  const std::string costs = pipeloom::SerializeCosts(measured);
  if (layers.empty()) return pipeloom::WriteFile(stages, costs);
  PIPELOOM_ASSIGN_OR_RETURN(const pipeloom::LayerCosts of_layers,
                            MeasureLayers(job, measured, device));
  PIPELOOM_RETURN_IF_ERROR(pipeloom::WriteFiles(
      {pipeloom::FileOfBytes(stages, costs),
       pipeloom::FileOfBytes(layers,
                             pipeloom::SerializeLayerCosts(of_layers))}));
  Print(absl::StrCat("wrote ", stages, ", for pipeloom simulate --costs\n",
                     "wrote ", layers, ", for pipeloom tune --layers"));
  return absl::OkStatus();
}

}  // namespace gpt
