// What the files of costs, of layer costs and of layer ranges share.

#ifndef PIPELOOM_IR_SRC_FORMATS_COST_JSON_H_
#define PIPELOOM_IR_SRC_FORMATS_COST_JSON_H_

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"

namespace pipeloom::formats {

inline constexpr std::pair<const char*, PerStage Costs::*> kCostFields[] = {
    {"forward", &Costs::forward},
    {"backward_input", &Costs::backward_input},
    {"backward_weight", &Costs::backward_weight},
    {"memory_forward", &Costs::memory_forward},
    {"memory_input", &Costs::memory_input},
    {"memory_weight", &Costs::memory_weight}};

// Refuses a file that states a "version" other than `version`.
absl::Status CheckVersion(const nlohmann::json& file, int version);

// A number, or a list with one for each `item`: "stage" or "layer".
absl::StatusOr<PerStage> ParsePerStage(const nlohmann::json& value,
                                       const char* key, const char* item);
std::string ToJson(const PerStage& cost);

}  // namespace pipeloom::formats

#endif  // PIPELOOM_IR_SRC_FORMATS_COST_JSON_H_
