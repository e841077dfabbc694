// Reads an action from the notation that ToString() writes.

#ifndef PIPELOOM_IR_SRC_FORMATS_ACTION_TEXT_H_
#define PIPELOOM_IR_SRC_FORMATS_ACTION_TEXT_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "pipeloom/ir/action.h"

namespace pipeloom {

// Whether a named constructor of Action could have made `action`, whatever its
// numbers: its kind exists, and the fields that do not apply are at rest.
constexpr bool IsWellFormed(const Action& action) {
  if (action.kind == ActionKind::kOverlap) {
    return action.other_kind == ActionKind::kBackward ||
           action.other_kind == ActionKind::kBackwardInput;
  }
  return IsKnown(action.kind) && action.other_kind == ActionKind::kBackward &&
         action.other_microbatch == kNone &&
         (IsMessage(action.kind) || action.other_stage == kNone) &&
         (!IsSharding(action.kind) || action.microbatch == kNone);
}

// How an action was written, where that is not how ToString() writes it.
struct Spelling {
  bool lower_case = false;
  // Spaces within one action, as in "0 F 1".
  bool inner_space = false;
  // "BW", which older PyTorch wrote for a full backward.
  bool old_backward = false;
};

// Reads all of `text` as one action, in any letter case. Returns OutOfRange
// for a number past limits.h, and InvalidArgument for any other fault.
absl::StatusOr<Action> ParseAction(std::string_view text,
                                   Spelling* spelling = nullptr);

// Whether `text` was meant as an action, even if it is a broken one such as
// "0F1x". A title such as "1F1B schedule" was not.
bool LooksLikeAction(std::string_view text);

// Of the action that `text` starts with, or 0.
size_t LengthOfAction(std::string_view text);

// Whether its first word is a kind and a microbatch, as "F0" is.
bool LacksItsStage(std::string_view text);

// Whether a send or a receive runs along the chain, and so needs no "@".
bool FacesNeighbour(const Action& message);

// Whether ParseAction() reads ToString(action) back as `action`.
bool IsWritable(const Action& action);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_SRC_FORMATS_ACTION_TEXT_H_
