// What each layer of a model costs, and which layers each stage gets.

#ifndef PIPELOOM_IR_LAYERS_H_
#define PIPELOOM_IR_LAYERS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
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
  // As much of a layer's `memory_forward` as the layer before it keeps too, and
  // a stage that has both holds once.
  PerStage memory_shared = 0.0;
  // As much of the last layer's as the loss keeps, which is not recomputed.
  double memory_loss = 0;
  // Empty, or a letter of layout.h for each layer.
  std::string kinds;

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

// The stages in order. They cover the layers from 0 on. Only those of a layout
// may be empty.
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

// What people run: equal numbers of blocks if `kinds` allows that, with the
// embedding and the output layer at the ends, and otherwise EvenSplit().
LayerSplit UsualSplit(const LayerCosts& layers, int num_stages);

// A stage runs its layers in turn. One that recomputes holds only its
// checkpoint until its I, which takes a forward longer. `split` must cover
// exactly the layers.
Costs StageCosts(const LayerCosts& layers, const LayerSplit& split);

// A model, for any schedule to run.
struct LayeredModel {
  LayerCosts layers;
  // By default UsualSplit().
  std::optional<LayerSplit> split;
  // Whether every stage recomputes, whatever `split` says.
  bool recompute = false;
};

// StageCosts() for the stages of `schedule`. Returns InvalidArgument if the
// split does not fit it or the layers. With units, a forward-only schedule
// keeps no activations.
absl::StatusOr<Costs> StageCosts(const LayeredModel& model,
                                 const Schedule& schedule);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_LAYERS_H_
