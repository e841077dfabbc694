// Figures, as every JSON report has them.

#ifndef PIPELOOM_IR_SRC_FORMATS_FIGURES_JSON_H_
#define PIPELOOM_IR_SRC_FORMATS_FIGURES_JSON_H_

#include <algorithm>
#include <nlohmann/json.hpp>

#include "pipeloom/ir/simulator.h"

namespace pipeloom {

// Whether the costs gave more than activations, so that parts are worth
// showing.
inline bool HasParts(const Figures& figures) {
  return figures.has_units ||
         std::ranges::any_of(figures.parts, [](const MemoryParts& parts) {
           return parts.resident() > 0;
         });
}

inline nlohmann::json FiguresToJson(const Figures& figures) {
  nlohmann::json json = {{"step", figures.step},
                         {"span", figures.span},
                         {"bubble", figures.bubble},
                         {"peak_memory", figures.peak_memory}};
  if (figures.stage_share != 1) json["stage_share"] = figures.stage_share;
  if (figures.has_units) json["units"] = "ms, bytes";
  if (figures.optimizer_step > 0)
    json["optimizer_step"] = figures.optimizer_step;
  if (!figures.host_memory.empty()) json["host_memory"] = figures.host_memory;
  if (!HasParts(figures)) return json;
  for (const MemoryParts& parts : figures.parts) {
    nlohmann::json& rank = json["memory_parts"].emplace_back();
    for (const MemoryPart& part : kMemoryParts)
      rank[part.key] = parts.*part.member;
  }
  return json;
}

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_FORMATS_FIGURES_JSON_H_
