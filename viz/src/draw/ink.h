// How the pictures for a terminal are laid out and coloured.

#ifndef PIPELOOM_VIZ_SRC_DRAW_INK_H_
#define PIPELOOM_VIZ_SRC_DRAW_INK_H_

#include "pipeloom/ir/action.h"

namespace pipeloom::viz {

inline constexpr int kLeastWidth = 40;

// Indices into the 256 colours that terminals share, nearest to FillColor().
struct Ink {
  const char* label;
  const char* filler;
};
inline constexpr Ink kDim = {"2", "2"};
inline constexpr Ink kFault = {"1;38;5;231;48;5;160", "38;5;160;48;5;160"};

inline Ink InkOf(ActionKind kind) {
  switch (kind) {
    case ActionKind::kForward:
      return {"38;5;16;48;5;110", "38;5;110;48;5;110"};
    case ActionKind::kBackwardInput:
      return {"38;5;16;48;5;222", "38;5;222;48;5;222"};
    case ActionKind::kBackwardWeight:
      return {"38;5;16;48;5;72", "38;5;72;48;5;72"};
    case ActionKind::kBackward:
      return {"38;5;16;48;5;209", "38;5;209;48;5;209"};
    case ActionKind::kOverlap:
      return {"38;5;16;48;5;182", "38;5;182;48;5;182"};
    case ActionKind::kSendForward:
    case ActionKind::kRecvForward:
      return {"38;5;32", ""};
    case ActionKind::kSendBackward:
    case ActionKind::kRecvBackward:
      return {"38;5;166", ""};
    default:
      return kDim;
  }
}

}  // namespace pipeloom::viz

#endif  // PIPELOOM_VIZ_SRC_DRAW_INK_H_
