// Costs as a user states them, in a file or from Python.

#ifndef PIPELOOM_IR_SRC_FORMATS_STATED_COSTS_H_
#define PIPELOOM_IR_SRC_FORMATS_STATED_COSTS_H_

#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "pipeloom/ir/layers.h"

namespace pipeloom::formats {

inline constexpr std::pair<const char*, PerStage Costs::*> kCostFields[] = {
    {"forward", &Costs::forward},
    {"backward_input", &Costs::backward_input},
    {"backward_weight", &Costs::backward_weight},
    {"memory_forward", &Costs::memory_forward},
    {"memory_input", &Costs::memory_input},
    {"memory_weight", &Costs::memory_weight}};

// Some keys of a costs file, with their values.
using StatedCosts = std::map<std::string, PerStage>;

// These fill in the defaults, and refuse what ParseCosts() and
// ParseLayerCosts() do.
absl::StatusOr<Costs> SettleCosts(const StatedCosts& stated);
absl::StatusOr<LayerCosts> SettleLayerCosts(const StatedCosts& stated);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_STATED_COSTS_H_
