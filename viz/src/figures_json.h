#ifndef PIPELOOM_VIZ_SRC_FIGURES_JSON_H_
#define PIPELOOM_VIZ_SRC_FIGURES_JSON_H_

#include <nlohmann/json.hpp>

#include "pipeloom/viz/print_figures.h"

namespace pipeloom::viz {

inline nlohmann::json FiguresToJson(const Figures& figures) {
  return {{"step", figures.step},
          {"span", figures.span},
          {"bubble", figures.bubble},
          {"peak_memory", figures.peak_memory}};
}

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_FIGURES_JSON_H_
