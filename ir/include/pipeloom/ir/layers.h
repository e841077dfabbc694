// What each layer of a model costs, and which layers each stage gets.

#ifndef PIPELOOM_IR_LAYERS_H_
#define PIPELOOM_IR_LAYERS_H_

#include <vector>

#include "absl/status/status.h"
#include "pipeloom/ir/costs.h"

namespace pipeloom {

inline constexpr int kMaxLayers = 65'536;

// A layer is any piece of a chain that a stage may begin with: an embedding, a
// block, an output head.
struct LayerCosts {
  int num_layers = 0;
  // Indexed by layer, where it is usually indexed by stage.
  Costs costs;
  // The size of each layer's input. It is all that a recomputing stage which
  // begins with that layer keeps from its forward. Where it is an empty list,
  // the tuner recomputes nothing.
  PerStage memory_checkpoint = std::vector<double>();

  bool knows_checkpoints() const { return !memory_checkpoint.values().empty(); }

  friend bool operator==(const LayerCosts&, const LayerCosts&) = default;
};

// One stage's layers: from `begin` up to, but not including, `end`.
struct LayerRange {
  int begin = 0;
  int end = 0;
  bool recompute = false;

  friend bool operator==(const LayerRange&, const LayerRange&) = default;
};

// The stages in order. They are not empty, and cover the layers from 0 on.
struct LayerSplit {
  std::vector<LayerRange> stages;

  int num_stages() const { return static_cast<int>(stages.size()); }
  int num_layers() const { return stages.empty() ? 0 : stages.back().end; }

  friend bool operator==(const LayerSplit&, const LayerSplit&) = default;
};

// These return InvalidArgument, naming the key and the layer or stage.
absl::Status CheckLayerCosts(const LayerCosts& layers);
absl::Status CheckLayerSplit(const LayerSplit& split);

// Equal numbers of layers; the earlier stages take one more if some must.
// Needs 1 <= num_stages <= num_layers.
LayerSplit EvenSplit(int num_layers, int num_stages);

// A stage costs the sum of its layers. One that recomputes holds only its
// checkpoint until its I, which takes a forward longer, and all from there
// until its W. `split` must cover exactly the layers.
Costs StageCosts(const LayerCosts& layers, const LayerSplit& split);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_LAYERS_H_
