#include "executor/src/observers/layer_probe.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <string>

#include "executor/src/autograd/backward_pass.h"
#include "executor/src/autograd/gradients_aside.h"
#include "executor/src/autograd/running.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/loss_trial.h"
#include "executor/src/loss/op_watch.h"
#include "executor/src/loss/widening.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/executor/memory_meter.h"
#include "pipeloom/executor/tape.h"

namespace pipeloom::internal {
namespace {

// As a stage would receive them.
Tensors FreshCopies(Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined())
      tensor =
          tensor.detach().clone().set_requires_grad(tensor.requires_grad());
  }
  return tensors;
}

// Tells how much of some tensors' memory is still held by others.
class StorageWatch {
 public:
  void Watch(const Tensors& tensors) {
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || !tensor.has_storage()) continue;
      storages_.emplace(
          tensor.storage().unsafeGetStorageImpl(),
          std::pair(tensor.storage().getWeakStorageImpl(), tensor.nbytes()));
    }
  }
  double SharedWith(const StorageWatch& other) const {
    double bytes = 0;
    for (const auto& [address, watched] : storages_)
      bytes += other.storages_.contains(address)
                   ? static_cast<double>(watched.second)
                   : 0;
    return bytes;
  }
  double Alive() const {
    double bytes = 0;
    for (const auto& [address, watched] : storages_)
      bytes +=
          watched.first.expired() ? 0 : static_cast<double>(watched.second);
    return bytes;
  }

 private:
  std::map<const void*,
           std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, size_t>>
      storages_;
};

}  // namespace

double BytesIn(const Tensors& tensors) {
  std::set<const void*> seen;
  double bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second)
      continue;
    bytes += static_cast<double>(tensor.numel() * tensor.element_size());
  }
  return bytes;
}

double MillisecondsOn(c10::Device device) {
  if (!device.is_cpu())
    c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
  return std::chrono::duration<double, std::milli>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

LayerProbe::LayerProbe(const Stage& layer, int index, Tensors inputs,
                       std::vector<std::string> labels, const Batch& batch,
                       const LossFunction* loss, c10::Device device)
    : layer_(layer),
      index_(index),
      inputs_(std::move(inputs)),
      input_labels_(std::move(labels)),
      batch_(batch),
      loss_(loss),
      device_(device) {
  for (const at::Tensor& buffer : layer.buffers)
    buffers_.emplace_back(buffer, buffer.detach().clone());
}

LayerProbe::~LayerProbe() {
  for (auto& [weight, gradient] : weights_) weight.mutable_grad() = gradient;
  for (auto& saved : buffers_)
    IgnoringErrors([&] { saved.first.detach().copy_(saved.second); });
}

void LayerProbe::Adopt(const at::Tensor& weight) {
  const auto is_it = [&](const auto& known) {
    return known.first.is_same(weight);
  };
  if (std::ranges::any_of(weights_, is_it)) return;
  TORCH_CHECK(!IsSubclass(weight),
              "it has a DTensor or another subclass for a weight; profile it "
              "before it is sharded");
  weights_.emplace_back(weight, std::exchange(weight.mutable_grad(), {}));
}

Tensors LayerProbe::weights() const {
  Tensors all;
  for (const auto& each : weights_) all.push_back(each.first);
  return all;
}

void LayerProbe::Run(bool split, const Observer& observe) {
  output_labels_.clear();
  const std::function<void(int)> on_layer = [&](int) {
    observe(Moment::kLayer, {});
  };
  const StageContext context = {.stage = index_,
                                .batch = &batch_,
                                .input_labels = input_labels_,
                                .output_labels = &output_labels_,
                                .on_layer = &on_layer};
  const RunningScope running(nullptr);
  const ContextScope scope(context);
  const c10::AutoGradMode grad_mode(true);
  Tape tape;
  // The first layer's inputs are the trainer's, and take none of a rank's room.
  Tensors inputs = index_ == 0 ? inputs_ : FreshCopies(inputs_);
  for (at::Tensor& input : inputs) {
    if (input.defined() && input.requires_grad())
      input = index_ == 0 ? input.detach() : tape.Watch(input);
  }
  observe(Moment::kStart, inputs);
  Tensors outputs = layer_.forward(inputs, context);
  if (loss_ != nullptr) {
    observe(Moment::kLoss, outputs);
    // They stay until the loss has been observed.
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    outputs = {(*loss_)(outputs, batch_.targets, context)};
    TORCH_CHECK(outputs[0].defined() && outputs[0].numel() == 1,
                "the loss must be one number");
  }
  observe(Moment::kOutputs, outputs);
  tape.SetOutputs(outputs);
  inputs.clear();
  outputs.clear();
  observe(Moment::kForward, {});

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      c10::autocast_dispatch_keyset);
  Tensors gradients;
  for (const at::Tensor& output : outputs_) {
    gradients.push_back(output.defined() && output.requires_grad()
                            ? at::full_like(output, 1e-3)
                            : at::Tensor());
  }
  split ? tape.BackwardInput(std::move(gradients))
        : tape.Backward(std::move(gradients));
  observe(Moment::kInput, {});
  if (split) tape.BackwardWeight();
  tape = Tape();
  observe(Moment::kWeight, {});
}

double LayerProbe::WarmUp() {
  for (const at::Tensor& weight : layer_.parameters) Adopt(weight);
  for (const auto& [name, weight] : layer_.tied) Adopt(weight);
  const MemoryMeter meter(device_);
  Run(/*split=*/false, [&](Moment moment, const Tensors& tensors) {
    if (moment != Moment::kOutputs) return;
    ForEachUseOfALeaf(tensors, [&](const at::Tensor& leaf) { Adopt(leaf); });
    outputs_ = FreshCopies(tensors);
  });
  Tensors known = outputs_;
  for (const auto& each : weights_) known.push_back(each.first.grad());
  return std::max(0.0, static_cast<double>(meter.bytes()) - BytesIn(known));
}

std::array<double, 3> LayerProbe::Time() {
  std::map<Moment, double> at;
  Run(/*split=*/true, [&](Moment moment, const Tensors&) {
    // A stage of several layers finds its way to the first only once.
    if (moment == Moment::kLayer) moment = Moment::kStart;
    if (moment != Moment::kLoss && moment != Moment::kOutputs)
      at[moment] = MillisecondsOn(device_);
  });
  return {at[Moment::kForward] - at[Moment::kStart],
          at[Moment::kInput] - at[Moment::kForward],
          at[Moment::kWeight] - at[Moment::kInput]};
}

// The loss runs alone, and is taken to need twice as much for a pair.
TrialMemory LayerProbe::MeasureTrial(const Tensors& outputs, bool tries_loss,
                                     bool is_wide) {
  const MemoryMeter meter(device_);
  Tensors leaves = FreshCopies(outputs);
  Tensors targets = batch_.targets;
  std::optional<Widening> widening;
  if (is_wide) {
    widening.emplace(outputs, /*has_weights=*/true);
    for (at::Tensor& leaf : leaves) {
      if (leaf.defined())
        leaf =
            Widening::Of(leaf.detach()).set_requires_grad(leaf.requires_grad());
    }
    std::ranges::transform(targets, targets.begin(), Widening::Of);
  }
  const uint64_t first_node = at::sequence_number::peek();
  Tensors copies = leaves;
  for (at::Tensor& copy : copies) {
    if (copy.defined()) copy = copy.clone();
  }
  Extras extras;
  extras.is_of_trial = true;
  StageContext context = *CurrentStageContext();
  context.extras = &extras;
  const ContextScope scope(context);
  OpWatch watch(/*constant_factors=*/false, /*rows=*/0);
  watch.BeginLoss();
  at::Tensor loss = (*loss_)(copies, targets, context);
  watch.Stop();
  if (!tries_loss && extras.returned.empty()) return {};
  if (!loss.grad_fn() || !LossTrial::IsPossible(loss, copies, watch)) return {};
  copies.clear();
  const LossShape shape =
      ReadLoss(loss, {0, first_node}, targets, watch.factors());
  const bool is_plain = shape.doubt == Doubt::kNone &&
                        watch.RecipeOf(loss).is_plain &&
                        !watch.last_statistic();
  if (!is_wide && extras.returned.empty() && (shape.in_stage || is_plain))
    return {};
  const GradientsAside gradients =
      TakeGradientsAside(std::exchange(loss, {}), 1, first_node);
  TrialMemory memory;
  memory.kept = static_cast<double>(meter.bytes());
  memory.top =
      2 * (static_cast<double>(meter.peak()) + BytesIn(batch_.targets));
  return memory;
}

TrialMemory LayerProbe::MeasureTrials(bool tries_loss) {
  TrialMemory memory;
  Tensors outputs;
  Run(/*split=*/false, [&](Moment moment, const Tensors& tensors) {
    if (moment == Moment::kLoss) outputs = tensors;
    if (moment != Moment::kOutputs) return;
    memory = MeasureTrial(outputs, tries_loss, /*is_wide=*/false);
    if (memory.top == 0 || !Widening::IsOfUse(outputs)) return;
    // Then the trials stay in 16 bits too.
    IgnoringErrors([&] {
      const TrialMemory wide =
          MeasureTrial(outputs, tries_loss, /*is_wide=*/true);
      memory.kept = std::max(memory.kept, wide.kept);
      memory.top = std::max(memory.top, wide.top);
    });
  });
  return memory;
}

LayerMemory LayerProbe::Measure() {
  LayerMemory memory;
  for (const bool split : {true, false}) {
    MemoryMeter meter(device_);
    StorageWatch inputs, outputs;
    int64_t start = 0, before_loss = 0;
    const auto end_pass = [&] {
      const PassMemory pass = {static_cast<double>(meter.bytes() - start),
                               static_cast<double>(meter.peak() - start)};
      start = meter.bytes();
      meter.ResetPeak();
      return pass;
    };
    Run(split, [&](Moment moment, const Tensors& tensors) {
      switch (moment) {
        case Moment::kStart:
          return inputs.Watch(index_ > 0 ? tensors : Tensors());
        case Moment::kLayer:
          return;
        case Moment::kLoss:
          before_loss = meter.bytes();
          return outputs.Watch(tensors);
        case Moment::kOutputs:
          if (loss_ == nullptr) return outputs.Watch(tensors);
          memory.kept_by_loss =
              static_cast<double>(meter.bytes() - before_loss);
          return;
        case Moment::kForward:
          memory.forward = end_pass();
          memory.kept_inputs = inputs.Alive();
          memory.kept_outputs = outputs.Alive();
          memory.passed_on = outputs.SharedWith(inputs);
          return;
        case Moment::kInput:
          (split ? memory.input : memory.whole) = end_pass();
          return;
        case Moment::kWeight:
          if (split) memory.weight = end_pass();
      }
    });
  }
  return memory;
}

}  // namespace pipeloom::internal
