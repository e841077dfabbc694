// The two files of `tune --layers`.

#ifndef PIPELOOM_IR_LAYERS_IO_H_
#define PIPELOOM_IR_LAYERS_IO_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom {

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

#endif  // PIPELOOM_IR_LAYERS_IO_H_
