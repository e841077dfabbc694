// The two files of `tune --layers`: what each layer of a model costs, and which
// layers each stage gets.

#ifndef PIPELOOM_IR_LAYERS_H_
#define PIPELOOM_IR_LAYERS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"

namespace pipeloom {

// A layer is any piece of a chain that a stage may begin with: an embedding, a
// block, an output head.
struct LayerCosts {
  int num_layers = 0;
  // Indexed by layer, where it is usually indexed by stage.
  Costs costs;
  // The size of each layer's input. It is all that a recomputing stage which
  // begins with that layer keeps from its forward.
  PerStage memory_checkpoint = 0.0;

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
// checkpoint until its I, which takes a forward longer. `split` must cover
// exactly the layers.
Costs StageCosts(const LayerCosts& layers, const LayerSplit& split);

// Layer costs are stored as a costs file whose lists have an entry per layer.
// It may also hold "memory_checkpoint", and "layers", the number of layers,
// which is needed only if no value is a list:
//
//   {"forward": [1, 1, 3], "backward_input": [1, 1, 3],
//    "backward_weight": [1, 1, 3], "comm": 0.1}
//
// A split is stored as
//
//   {"format": "pipeloom.layers", "version": 1, "stages": [
//     {"begin": 0, "end": 2, "recompute": true},
//     {"begin": 2, "end": 3, "recompute": false}]}
//
// What is parsed has passed its check. Errors from reading name the file.
absl::StatusOr<LayerCosts> ParseLayerCosts(std::string_view bytes);
absl::StatusOr<LayerCosts> ReadLayerCosts(std::string_view path);
std::string SerializeLayerCosts(const LayerCosts& layers);

absl::StatusOr<LayerSplit> ParseLayerSplit(std::string_view bytes);
absl::StatusOr<LayerSplit> ReadLayerSplit(std::string_view path);
std::string SerializeLayerSplit(const LayerSplit& split);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_LAYERS_H_
