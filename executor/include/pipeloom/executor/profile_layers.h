// Measures the time and memory of a model's layers, for `pipeloom tune
// --layers` and the other commands that take what `pipeloom estimate` writes.

#ifndef PIPELOOM_EXECUTOR_PROFILE_LAYERS_H_
#define PIPELOOM_EXECUTOR_PROFILE_LAYERS_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/batch.h"
#include "pipeloom/executor/stage.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom {

struct LayerProfileOptions {
  // Where the layers and the example are.
  c10::Device device = c10::kCPU;
  // Makes an optimiser of copies of a layer's weights, which have gradients,
  // and returns its step. Without it the optimiser takes no time and no memory.
  std::function<std::function<void()>(const Tensors& weights)> make_optimizer;
  // As in ExecutorOptions.
  bool sum_in_float32 = true;
  // Each time is the median of this many.
  int repeats = 5;
  // If positive, the optimiser is tried on about this many of a larger layer's
  // elements, and what it takes is scaled up.
  int64_t most_optimized = 0;
  // Whether two layers on one rank share the tensor that they tie by name.
  bool shares_tied = false;
  // Whether to count the memory of the calls with which Reduction::kAuto would
  // try the loss on pairs of microbatches.
  bool tries_loss = false;
};

// Runs each layer alone, on what the one before it gives for the microbatch
// `example`. The last is measured with the `loss`. It needs no other rank, and
// leaves weights, gradients, buffers and random generators as they were.
//
// Of each layer it reads `forward`, `buffers`, `tied` and `parameters`, to
// which it adds those that a backward reaches. Messages take no time in the
// result. An error names the layer.
absl::StatusOr<LayerCosts> ProfileLayers(
    const std::vector<Stage>& layers, const Batch& example,
    const LossFunction& loss, const LayerProfileOptions& options = {});

// The same for a model that need not fit. Each layer is dropped before the next
// is made. `make` may throw.
absl::StatusOr<LayerCosts> ProfileLayers(
    int count, const std::function<Stage(int)>& make, const Batch& example,
    const LossFunction& loss, const LayerProfileOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_PROFILE_LAYERS_H_
