// Splits as Megatron's --pipeline-model-parallel-layout writes them.
//
// E is the embedding, t a block, m a multi-token head, and L the output layer
// with the loss. | stands between stages, which may be empty. Commas mean
// nothing. x*3 and (xy|)*3 repeat, without nesting.

#ifndef PIPELOOM_IR_LAYOUT_H_
#define PIPELOOM_IR_LAYOUT_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Layers that have no `kinds` are taken for E, blocks and L. Returns
// InvalidArgument for bad syntax, and for other layers than these.
absl::StatusOr<LayerSplit> ParseLayout(std::string_view text,
                                       const LayerCosts& layers);

// Nothing if the layers have no `kinds`, or Megatron could not run the split on
// the ranks that `schedule` gives its stages.
std::optional<std::string> LayoutOf(const LayerSplit& split,
                                    const LayerCosts& layers,
                                    const Schedule& schedule);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_LAYOUT_H_
