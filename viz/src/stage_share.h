#ifndef PIPELOOM_VIZ_SRC_STAGE_SHARE_H_
#define PIPELOOM_VIZ_SRC_STAGE_SHARE_H_

#include <string>

#include "pipeloom/viz/print_figures.h"
#include "support/strings.h"

namespace pipeloom::viz {

inline std::string DescribeShare(const std::string& name,
                                 const Figures& figures) {
  return "the model is the same, so each stage of " + name + " has " +
         Number(figures.stage_share) + " of a stage's costs";
}

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_STAGE_SHARE_H_
