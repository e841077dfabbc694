#ifndef PIPELOOM_VIZ_SRC_FIGURES_JSON_H_
#define PIPELOOM_VIZ_SRC_FIGURES_JSON_H_

#include <nlohmann/json.hpp>
#include <string>

#include "pipeloom/viz/print_figures.h"
#include "support/strings.h"

namespace pipeloom::viz {

inline nlohmann::json FiguresToJson(const Figures& figures) {
  nlohmann::json json = {{"step", figures.step},
                         {"span", figures.span},
                         {"bubble", figures.bubble},
                         {"peak_memory", figures.peak_memory}};
  if (figures.stage_share != 1) json["stage_share"] = figures.stage_share;
  return json;
}

inline std::string DescribeShare(const std::string& name,
                                 const Figures& figures) {
  return "the model is the same, so each stage of " + name + " has " +
         Number(figures.stage_share) + " of a stage's costs";
}

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_FIGURES_JSON_H_
