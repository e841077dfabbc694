#include "pipeloom/executor/profile_layers.h"

#include <ATen/ATen.h>
#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/gradients/account.h"
#include "executor/src/observers/layer_probe.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/memory_meter.h"
#include "pipeloom/ir/status_macros.h"
#include "support/strings.h"

namespace pipeloom {
namespace internal {
namespace {

struct OptimizerUse {
  double state = 0;
  double transient = 0;
  double time = 0;
};

// Tries it on copies of those `weights` that train.
OptimizerUse TryOptimizer(const Tensors& weights,
                          const LayerProfileOptions& options) {
  Tensors scratch;
  for (const at::Tensor& weight : weights) {
    if (!weight.requires_grad()) continue;
    scratch.push_back(weight.detach().clone().requires_grad_());
    scratch.back().mutable_grad() = at::full_like(weight, 1e-3);
  }
  if (scratch.empty() || !options.make_optimizer) return {};
  MemoryMeter meter(options.device);
  const std::function<void()> step = options.make_optimizer(scratch);
  step();
  const auto state = static_cast<double>(meter.bytes());
  meter.ResetPeak();
  const double start = MillisecondsOn(options.device);
  step();
  return {state, static_cast<double>(meter.peak()) - state,
          MillisecondsOn(options.device) - start};
}

class LayerSurvey {
 public:
  LayerSurvey(const std::vector<Stage>& layers, const Batch& example,
              const LossFunction& loss, const LayerProfileOptions& options)
      : layers_(layers), example_(example), loss_(loss), options_(options) {
    for (const at::Tensor& input : example.inputs)
      inputs_.push_back(input.defined() ? input.detach().clone() : input);
  }

  void Add(int index) {
    const bool is_last = index + 1 == layers_.size();
    LayerProbe probe(layers_[index], index, inputs_, example_,
                     is_last ? &loss_ : nullptr, options_.device);
    const double cached = probe.WarmUp();
    AddTimes(probe, index);
    AddPasses(probe.Measure(), WideningOf(probe.weights()));
    AddWeights(probe.weights(), index, cached);
    result_.memory_checkpoint.Append(index == 0 ? 0 : BytesIn(inputs_));
    inputs_ = probe.outputs();
    Put(&Costs::boundary, is_last ? 0 : BytesIn(inputs_));
  }

  LayerCosts Finish() && {
    result_.num_layers = static_cast<int>(layers_.size());
    result_.costs.has_units = true;
    const Tensors& first = example_.inputs;
    if (layers_.size() > 2 && !first.empty() && first[0].defined() &&
        !first[0].is_floating_point())
      result_.kinds = "E" + std::string(layers_.size() - 2, 't') + "L";
    return std::move(result_);
  }

 private:
  void Put(PerStage Costs::* field, double value) {
    (result_.costs.*field).Append(value);
  }

  void AddTimes(LayerProbe& probe, int index) {
    std::vector<std::array<double, 3>> runs(options_.repeats);
    for (std::array<double, 3>& run : runs) run = probe.Time();
    const auto median = [&](int pass) {
      std::ranges::sort(runs, {}, [&](const auto& run) { return run[pass]; });
      return runs[runs.size() / 2][pass];
    };
    Put(&Costs::forward, median(0));
    Put(&Costs::backward_input, index == 0 ? 0 : median(1));
    Put(&Costs::backward_weight, median(2) + (index == 0 ? median(1) : 0));
  }

  // On the CPU, adding a short gradient to its sum first makes a wide copy.
  double WideningOf(const Tensors& weights) const {
    double most = 0;
    for (const at::Tensor& weight : weights) {
      if (IsSummed(weight) && weight.is_cpu())
        most = std::max(most, 4 * static_cast<double>(weight.numel()));
    }
    return most;
  }

  bool IsSummed(const at::Tensor& weight) const {
    return weight.requires_grad() && options_.sum_in_float32 &&
           IsShort(weight.scalar_type());
  }

  void AddPasses(LayerMemory memory, double widening) {
    // A view of what the layer before keeps counts as kept, and as shared, so
    // that the next layer can share it too.
    if (memory.kept_inputs == 0) {
      const double carried = std::min(memory.passed_on, kept_before_);
      memory.kept_outputs = std::max(memory.kept_outputs, carried);
      memory.kept_inputs = carried;
      memory.forward.change += carried;
      memory.input.change -= carried;
    }
    const auto above = [](const PassMemory& pass) {
      return pass.top - std::max(pass.change, 0.0);
    };
    const double kept = std::max(0.0, memory.forward.change);
    const double input = std::max(-kept, memory.input.change);
    Put(&Costs::memory_forward, kept);
    Put(&Costs::memory_input, input);
    Put(&Costs::memory_weight, 0 - kept - input);
    Put(&Costs::transient_forward, above(memory.forward));
    Put(&Costs::transient_input, above(memory.input));
    Put(&Costs::transient_weight, above(memory.weight) + widening);
    // Zero would stand for not known.
    Put(&Costs::transient_backward, std::max(1.0, memory.whole.top + widening));
    result_.memory_shared.Append(
        std::min({kept, memory.kept_inputs, kept_before_}));
    kept_before_ = memory.kept_outputs;
    result_.memory_loss =
        std::min(kept, memory.kept_by_loss + memory.kept_outputs);
  }

  double GradientBytes(const Tensors& weights) const {
    double bytes = 0;
    for (const at::Tensor& weight : weights) {
      if (!weight.requires_grad()) continue;
      bytes +=
          static_cast<double>(weight.numel() * (weight.element_size() +
                                                (IsSummed(weight) ? 4 : 0)));
    }
    return bytes;
  }

  // Two small weights and then three show how much of what the optimiser takes
  // grows with all its weights, and not with the largest.
  double SummedTransient(Tensors weights) const {
    std::erase_if(weights,
                  [](const at::Tensor& w) { return !w.requires_grad(); });
    if (weights.empty()) return 0;
    const at::Tensor small =
        at::ones({128, 128}, weights[0].options()).requires_grad_();
    const double each = TryOptimizer(Tensors(3, small), options_).transient -
                        TryOptimizer(Tensors(2, small), options_).transient;
    return std::round(std::max(0.0, each) / BytesIn({small}) *
                      BytesIn(weights));
  }

  void AddWeights(const Tensors& weights, int index, double cached) {
    const OptimizerUse once = TryOptimizer(weights, options_);
    const double gradients = GradientBytes(weights);
    Put(&Costs::weights,
        BytesIn(weights) + BytesIn(layers_[index].buffers) + cached);
    // Autograd comes to the casts that autocast has cached last of all, and
    // holds their gradients until then.
    Put(&Costs::gradients, gradients + cached);
    Put(&Costs::optimizer_state, once.state);
    Put(&Costs::optimizer_step, once.time);
    const double summed = SummedTransient(weights);
    Put(&Costs::transient_optimizer, std::max(0.0, once.transient - summed));
    Put(&Costs::transient_optimizer_summed, summed);

    if (index == 0) first_weights_ = weights;
    // Copies that are tensors of their own take room on any rank.
    Tensors same = index == 0 ? Tensors() : weights;
    std::erase_if(same, [&](const at::Tensor& weight) {
      return std::ranges::none_of(first_weights_, [&](const at::Tensor& first) {
        return first.is_same(weight);
      });
    });
    const double tied = GradientBytes(same);
    Put(&Costs::tied_copy,
        BytesIn(same) + (tied > 0 ? tied * (1 + once.state / gradients) : 0));
  }

  const std::vector<Stage>& layers_;
  const Batch& example_;
  const LossFunction& loss_;
  const LayerProfileOptions& options_;
  // The next layer's.
  Tensors inputs_;
  Tensors first_weights_;
  // What the latest layer keeps of its outputs.
  double kept_before_ = 0;
  LayerCosts result_;
};

}  // namespace
}  // namespace internal

absl::StatusOr<LayerCosts> ProfileLayers(const std::vector<Stage>& layers,
                                         const Batch& example,
                                         const LossFunction& loss,
                                         const LayerProfileOptions& options) {
  const auto is_empty = [](const Stage& layer) { return !layer.forward; };
  if (layers.empty() || std::ranges::any_of(layers, is_empty) || !loss ||
      options.repeats < 1) {
    return absl::InvalidArgumentError(
        "a profile needs layers that each have a forward, a loss, and at least "
        "one repeat");
  }
  return Catching([&]() -> absl::StatusOr<LayerCosts> {
    const c10::DeviceGuard on_device(options.device);
    std::vector<std::pair<at::Generator, at::Tensor>> generators;
    for (const c10::Device device : {c10::Device(c10::kCPU), options.device}) {
      const at::Generator& generator =
          at::globalContext().defaultGenerator(device);
      generators.emplace_back(generator, generator.get_state());
    }
    const auto restore = c10::make_scope_exit([&] {
      for (auto& each : generators)
        IgnoringErrors([&] { each.first.set_state(each.second); });
    });
    internal::LayerSurvey survey(layers, example, loss, options);
    for (int index = 0; index < layers.size(); ++index) {
      const absl::Status status = Catching([&] {
        survey.Add(index);
        return absl::OkStatus();
      });
      if (!status.ok()) return WithPlace(absl::StrCat("layer ", index), status);
    }
    LayerCosts result = std::move(survey).Finish();
    PIPELOOM_RETURN_IF_ERROR(CheckLayerCosts(result));
    return result;
  });
}

}  // namespace pipeloom
