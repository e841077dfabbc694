#include "pipeloom/ir/action.h"

#include <iterator>
#include <ostream>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "ir/src/formats/action_text.h"

namespace pipeloom {

std::string_view ToString(ActionKind kind) {
  constexpr std::string_view kNames[] = {
      "F",       "I",           "W",       "B",      "OVERLAP_F_B",
      "SEND_F",  "RECV_F",      "SEND_B",  "RECV_B", "UNSHARD",
      "RESHARD", "REDUCE_GRAD", "OFFLOAD", "RELOAD"};
  static_assert(!IsKnown(static_cast<ActionKind>(std::size(kNames))),
                "every kind needs a name");
  return IsKnown(kind) ? kNames[static_cast<size_t>(kind)] : "?";
}

std::string ToString(const Action& action) {
  const std::string kind(ToString(action.kind));
  if (action.kind == ActionKind::kOverlap) {
    return absl::StrCat("(", action.stage, "F", action.microbatch, ";",
                        action.other_stage,
                        std::string(ToString(action.other_kind)),
                        action.other_microbatch, ")", kind);
  }
  if (IsSharding(action.kind)) return absl::StrCat(action.stage, kind);
  std::string text = absl::StrCat(action.stage, kind, action.microbatch);
  if (IsMessage(action.kind) && !FacesNeighbour(action))
    absl::StrAppend(&text, "@", action.other_stage);
  return text;
}

std::ostream& operator<<(std::ostream& out, const Action& action) {
  return out << ToString(action);
}

}  // namespace pipeloom
