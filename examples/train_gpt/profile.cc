#include "examples/train_gpt/profile.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "examples/train_gpt/meters.h"
#include "examples/train_gpt/model.h"
#include "examples/train_gpt/progress.h"
#include "pipeloom/executor/tape.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"

namespace gpt {
namespace {

constexpr int kRepeats = 9;
constexpr double kMebibyte = 1 << 20;

// A figure for each of F, I and W.
using Phases = std::array<double, 3>;

// Runs one layer on one microbatch.
class Probe {
 public:
  Probe(const Job& job, int layer, const pipeloom::Batch& batch,
        c10::Device device)
      : segment_(job.flags.model, {.begin = layer, .end = layer + 1}, device),
        input_(batch.inputs[0]) {
    const at::Tensor activation =
        at::randn({input_.size(0), input_.size(1), job.flags.model.width},
                  segment_.parameters()[0].value.options());
    if (layer > 0) input_ = activation;
    gradient_ = activation;
    if (layer == job.flags.model.num_layers() - 1) {
      targets_ = batch.targets[0];
      gradient_ = at::ones({}, activation.options());
    }
  }

  // Returns by how much each phase changes what `read` gives.
  Phases Run(const std::function<double()>& read) const {
    const double start = read();
    pipeloom::Tape tape;
    {
      const at::Tensor output = segment_.Forward(tape.Watch(input_.clone()));
      tape.SetOutputs(
          {targets_.defined() ? SummedLoss(output, targets_) : output});
    }
    const double forward = read();
    tape.BackwardInput({gradient_.clone()});
    const double input = read();
    tape.BackwardWeight();
    return {forward - start, input - forward, read() - input};
  }

  double input_mebibytes() const { return input_.nbytes() / kMebibyte; }

 private:
  Segment segment_;
  at::Tensor input_;
  at::Tensor targets_;
  at::Tensor gradient_;
};

double Sum(const Phases& phases) { return phases[0] + phases[1] + phases[2]; }

// Scales the probes' times, one entry for each layer, to those of the real
// steps. A probe runs alone, with other caches and another heap, so it gives
// only proportions. The output layer's large tensors feel that most, and it
// gets factors of its own from what the other layers leave of its stage's time.
void FitToStages(const pipeloom::LayerSplit& split,
                 const pipeloom::Costs& measured, std::vector<Phases>& layers) {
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
  const bool apart = split.stages[last].begin > 1;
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

pipeloom::LayerCosts MeasureLayers(const Job& job,
                                   const pipeloom::Costs& measured,
                                   c10::Device device) {
  const int layers = job.flags.model.num_layers();
  const pipeloom::Batch batch = job.corpus.Validation(
      job.rows / job.flags.data_parallel / job.schedule.num_microbatches,
      device);
  const Probe probes[] = {Probe(job, 0, batch, device),
                          Probe(job, 1, batch, device),
                          Probe(job, layers - 1, batch, device)};
  // The kinds take turns, as they do in a step, so none has the caches to
  // itself.
  std::vector<Phases> times[3];
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    for (int kind = 0; kind < 3; ++kind) {
      times[kind].push_back(
          probes[kind].Run([&] { return SynchronizedTime(device); }));
    }
  }
  Phases memory[3];
  for (int kind = 0; kind < 3; ++kind) {
    const MemoryMeter meter;
    memory[kind] = probes[kind].Run([&] { return meter.bytes() / kMebibyte; });
  }

  const auto kind_of = [&](int layer) {
    return layer == 0 ? 0 : layer < layers - 1 ? 1 : 2;
  };
  std::vector<Phases> medians(layers);
  for (int layer = 0; layer < layers; ++layer) {
    std::vector<Phases>& samples = times[kind_of(layer)];
    for (int phase = 0; phase < 3; ++phase) {
      std::ranges::sort(samples, {}, [&](const Phases& t) { return t[phase]; });
      medians[layer][phase] = samples[kRepeats / 2][phase];
    }
  }
  FitToStages(job.split, measured, medians);

  const auto per_layer = [&](const std::function<double(int layer)>& figure) {
    std::vector<double> values(layers);
    for (int layer = 0; layer < layers; ++layer) values[layer] = figure(layer);
    return values;
  };
  const auto time = [&](int phase) {
    return per_layer([&](int layer) { return medians[layer][phase]; });
  };
  const auto held = [&](int phase) {
    return per_layer([&](int layer) { return memory[kind_of(layer)][phase]; });
  };
  return {.num_layers = layers,
          .costs = {.forward = time(0),
                    .backward_input = time(1),
                    .backward_weight = time(2),
                    .comm = measured.comm,
                    .memory_forward = held(0),
                    .memory_input = held(1),
                    .memory_weight = held(2)},
          .memory_checkpoint = per_layer([&](int layer) {
            return probes[kind_of(layer)].input_mebibytes();
          })};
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
  PIPELOOM_RETURN_IF_ERROR(pipeloom::WriteFiles(
      {pipeloom::FileOfBytes(stages, costs),
       pipeloom::FileOfBytes(layers,
                             pipeloom::SerializeLayerCosts(
                                 MeasureLayers(job, measured, device)))}));
  Print(absl::StrCat("wrote ", stages, ", for pipeloom simulate --costs\n",
                     "wrote ", layers, ", for pipeloom tune --layers"));
  return absl::OkStatus();
}

}  // namespace gpt
