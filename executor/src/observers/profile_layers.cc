#include "pipeloom/executor/profile_layers.h"

#include <ATen/ATen.h>
#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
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
OptimizerUse TryOptimizer(Tensors weights, const LayerProfileOptions& options) {
  std::erase_if(weights,
                [](const at::Tensor& w) { return !w.requires_grad(); });
  if (BytesIn(weights) == 0 || !options.make_optimizer) return {};
  int64_t elements = 0;
  for (const at::Tensor& weight : weights) elements += weight.numel();
  const int64_t parts =
      options.most_optimized > 0 ? 1 + elements / options.most_optimized : 1;
  Tensors scratch;
  for (const at::Tensor& weight : weights) {
    const at::Tensor part = weight.dim() > 0 ? weight.chunk(parts)[0] : weight;
    scratch.push_back(part.detach().clone().requires_grad_());
    scratch.back().mutable_grad() = at::full_like(part, 1e-3);
  }
  const double scale = BytesIn(weights) / BytesIn(scratch);
  MemoryMeter meter(options.device);
  const std::function<void()> step = options.make_optimizer(scratch);
  step();
  const auto state = static_cast<double>(meter.bytes());
  meter.ResetPeak();
  const double start = MillisecondsOn(options.device);
  step();
  return {std::ceil(scale * state),
          std::ceil(scale * (static_cast<double>(meter.peak()) - state)),
          scale * (MillisecondsOn(options.device) - start)};
}

// cuBLAS takes tens of megabytes at each thread's first product, which would
// otherwise count as some layer's.
void WarmUpProducts(c10::Device device) {
  if (!device.is_cuda()) return;
  const c10::AutoGradMode grad_mode(true);
  const at::Tensor matrix = at::ones({16, 16}, device).requires_grad_();
  at::addmm(matrix[0], matrix, matrix).sum().backward();
}

class LayerSurvey {
 public:
  LayerSurvey(int count, const Batch& example, const LossFunction& loss,
              const LayerProfileOptions& options)
      : count_(count), example_(example), loss_(loss), options_(options) {
    for (const at::Tensor& input : example.inputs)
      inputs_.push_back(input.defined() ? input.detach().clone() : input);
  }

  void Add(Stage layer, int index) {
    TORCH_CHECK(layer.forward, "it has no forward");
    ListModuleState(layer);
    const bool is_last = index + 1 == count_;
    LayerProbe probe(layer, index, inputs_, labels_, example_,
                     is_last ? &loss_ : nullptr, options_.device);
    const double cached = probe.WarmUp();
    AddTimes(probe, index);
    const TrialMemory trials =
        is_last ? probe.MeasureTrials(options_.tries_loss) : TrialMemory();
    LayerMemory memory = probe.Measure();
    memory.forward.top += trials.top;
    AddPasses(memory, WideningOf(probe.weights()));
    AddWeights(layer, probe.weights(), index, cached, trials.kept);
    result_.memory_checkpoint.Append(index == 0 ? 0 : BytesIn(inputs_));
    inputs_ = probe.outputs();
    labels_ = probe.labels();
    if (!labels_.empty()) labels_.resize(inputs_.size());
    Put(&Costs::boundary, is_last ? 0 : BytesIn(inputs_));
  }

  LayerCosts Finish() && {
    result_.num_layers = count_;
    result_.costs.has_units = true;
    const Tensors& first = example_.inputs;
    if (count_ > 2 && !first.empty() && first[0].defined() &&
        !first[0].is_floating_point())
      result_.kinds = "E" + std::string(count_ - 2, 't') + "L";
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

  void AddWeights(const Stage& layer, const Tensors& weights, int index,
                  double cached, double kept_by_trials) {
    const OptimizerUse once = TryOptimizer(weights, options_);
    const double gradients = GradientBytes(weights);
    Put(&Costs::weights, BytesIn(weights) + BytesIn(layer.buffers) + cached);
    // Autograd comes to the casts that autocast has cached last of all, and
    // holds their gradients until then.
    Put(&Costs::gradients, gradients + cached + kept_by_trials);
    Put(&Costs::optimizer_state, once.state);
    Put(&Costs::optimizer_step, once.time);
    const double summed = SummedTransient(weights);
    Put(&Costs::transient_optimizer, std::max(0.0, once.transient - summed));
    Put(&Costs::transient_optimizer_summed, summed);

    const Tensors same = SharedWithFirst(layer, weights, index);
    const double tied = GradientBytes(same);
    Put(&Costs::tied_copy,
        BytesIn(same) + (tied > 0 ? tied * (1 + once.state / gradients) : 0));
  }

  // Copies that are tensors of their own take room on any rank.
  Tensors SharedWithFirst(const Stage& layer, const Tensors& weights,
                          int index) {
    Tensors same;
    for (const auto& [name, weight] : layer.tied) {
      if (index == 0) first_names_.insert(name);
      if (options_.shares_tied && first_names_.contains(name))
        same.push_back(weight);
    }
    for (const at::Tensor& weight :
         options_.shares_tied ? Tensors() : weights) {
      if (index == 0) first_weights_.push_back(weight);
      const auto is_it = [&](const at::Tensor& w) { return w.is_same(weight); };
      if (std::ranges::any_of(first_weights_, is_it)) same.push_back(weight);
    }
    return index == 0 ? Tensors() : same;
  }

  const int count_;
  const Batch& example_;
  const LossFunction& loss_;
  const LayerProfileOptions& options_;
  // The next layer's.
  Tensors inputs_;
  std::vector<std::string> labels_;
  Tensors first_weights_;
  std::set<std::string> first_names_;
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
  return ProfileLayers(
      static_cast<int>(layers.size()), [&](int index) { return layers[index]; },
      example, loss, options);
}

absl::StatusOr<LayerCosts> ProfileLayers(int count,
                                         const std::function<Stage(int)>& make,
                                         const Batch& example,
                                         const LossFunction& loss,
                                         const LayerProfileOptions& options) {
  if (count < 1 || !loss || options.repeats < 1) {
    return absl::InvalidArgumentError(
        "a profile needs layers, a loss, and at least one repeat");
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
    internal::WarmUpProducts(options.device);
    internal::LayerSurvey survey(count, example, loss, options);
    for (int index = 0; index < count; ++index) {
      const absl::Status status = Catching([&] {
        survey.Add(make(index), index);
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
