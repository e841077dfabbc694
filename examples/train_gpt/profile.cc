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

double Total(const pipeloom::Costs& costs, int stages) {
  double total = 0;
  for (int i = 0; i < stages; ++i) {
    total +=
        costs.forward[i] + costs.backward_input[i] + costs.backward_weight[i];
  }
  return total;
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

  const auto per_layer = [&](const std::function<double(int kind)>& figure) {
    std::vector<double> values(layers, figure(1));
    values.front() = figure(0);
    values.back() = figure(2);
    return values;
  };
  const auto median_time = [&](int phase, double scale) {
    return per_layer([&](int kind) {
      std::ranges::sort(times[kind], {},
                        [&](const Phases& t) { return t[phase]; });
      return scale * times[kind][kRepeats / 2][phase];
    });
  };
  const auto scaled = [&](double scale) {
    return pipeloom::LayerCosts{
        .num_layers = layers,
        .costs =
            {.forward = median_time(0, scale),
             .backward_input = median_time(1, scale),
             .backward_weight = median_time(2, scale),
             .comm = measured.comm,
             .memory_forward = per_layer([&](int k) { return memory[k][0]; }),
             .memory_input = per_layer([&](int k) { return memory[k][1]; }),
             .memory_weight = per_layer([&](int k) { return memory[k][2]; })},
        .memory_checkpoint =
            per_layer([&](int k) { return probes[k].input_mebibytes(); })};
  };
  pipeloom::LayerSplit split = job.split;
  std::erase_if(split.stages,
                [](const auto& range) { return range.begin == range.end; });
  return scaled(
      Total(measured, job.split.num_stages()) /
      Total(pipeloom::StageCosts(scaled(1), split), split.num_stages()));
}

}  // namespace

absl::Status WriteProfile(const Job& job, const pipeloom::Costs& measured,
                          c10::Device device) {
  const std::string& stages = job.flags.profile;
  const std::string layers = std::filesystem::path(stages)
                                 .replace_extension(".per-layer.json")
                                 .string();
  PIPELOOM_RETURN_IF_ERROR(
      pipeloom::WriteFile(stages, pipeloom::SerializeCosts(measured)));
  PIPELOOM_RETURN_IF_ERROR(pipeloom::WriteFile(
      layers,
      pipeloom::SerializeLayerCosts(MeasureLayers(job, measured, device))));
  Print(absl::StrCat("wrote ", stages, ", for pipeloom simulate --costs\n",
                     "wrote ", layers, ", for pipeloom tune --layers"));
  return absl::OkStatus();
}

}  // namespace gpt
