// Runs one layer alone, and measures its passes.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_LAYER_PROBE_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_LAYER_PROBE_H_

#include <c10/core/Device.h>

#include <array>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

// Of the tensors' own elements, each tensor once.
double BytesIn(const Tensors& tensors);

// Waits for the device, and returns the time in milliseconds.
double MillisecondsOn(c10::Device device);

// The change of memory in a pass, and its highest level above the start.
struct PassMemory {
  double change = 0;
  double top = 0;
};

struct LayerMemory {
  // F counts the input, and not an output that the layer does not keep.
  PassMemory forward, input, weight, whole;
  // How much of its inputs and of its outputs F keeps, and what the loss does.
  double kept_inputs = 0;
  double kept_outputs = 0;
  double kept_by_loss = 0;
  // How much of its outputs is its inputs' own memory.
  double passed_on = 0;
};

// What trials of the loss take beside its forward.
struct TrialMemory {
  // From one forward to the next.
  double kept = 0;
  double top = 0;
};

// Methods throw what the layer throws. It gives the weights new gradients, and
// puts the old ones and the buffers back when it is destroyed.
class LayerProbe {
 public:
  // `loss` is null but for the last layer. All must outlive it.
  LayerProbe(const Stage& layer, int index, Tensors inputs,
             std::vector<std::string> labels, const Batch& batch,
             const LossFunction* loss, c10::Device device);
  ~LayerProbe();
  LayerProbe(const LayerProbe&) = delete;
  LayerProbe& operator=(const LayerProbe&) = delete;

  // Comes first. Returns the memory that stays, beside the gradients, such as
  // autocast's copies of the weights.
  double WarmUp();
  const Tensors& outputs() const { return outputs_; }
  const std::vector<std::string>& labels() const { return output_labels_; }
  Tensors weights() const;

  // Of F, I and W, in milliseconds.
  std::array<double, 3> Time();
  LayerMemory Measure();
  // Zero for a loss that cannot be tried, and for one without metrics that is
  // plain or, without `tries_loss`, known.
  TrialMemory MeasureTrials(bool tries_loss);

 private:
  enum class Moment {
    kStart,
    kLayer,
    kLoss,
    kOutputs,
    kForward,
    kInput,
    kWeight
  };
  using Observer = std::function<void(Moment, const Tensors&)>;

  void Run(bool split, const Observer& observe);
  TrialMemory MeasureTrial(const Tensors& outputs, bool tries_loss,
                           bool is_wide);
  void Adopt(const at::Tensor& weight);

  const Stage& layer_;
  const int index_;
  const Tensors inputs_;
  const std::vector<std::string> input_labels_;
  const Batch& batch_;
  const LossFunction* const loss_;
  const c10::Device device_;
  // Each with the gradient, or the value, that it had.
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_, buffers_;
  Tensors outputs_;
  std::vector<std::string> output_labels_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_LAYER_PROBE_H_
