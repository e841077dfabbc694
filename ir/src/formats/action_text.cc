#include "ir/src/formats/action_text.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/ir/limits.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr std::pair<std::string_view, ActionKind> kKinds[] = {
    {"F", ActionKind::kForward},
    {"B", ActionKind::kBackward},
    {"I", ActionKind::kBackwardInput},
    {"W", ActionKind::kBackwardWeight},
    {"SEND_F", ActionKind::kSendForward},
    {"RECV_F", ActionKind::kRecvForward},
    {"SEND_B", ActionKind::kSendBackward},
    {"RECV_B", ActionKind::kRecvBackward},
    {"BW", ActionKind::kBackward},
    {"UNSHARD", ActionKind::kUnshard},
    {"RESHARD", ActionKind::kReshard},
    {"REDUCE_GRAD", ActionKind::kReduceGrad},
    {"OFFLOAD", ActionKind::kOffload},
    {"RELOAD", ActionKind::kReload},
    {"OVERLAP_F_B", ActionKind::kOverlap}};

int StepToNeighbour(ActionKind kind) {
  return kind == ActionKind::kSendForward || kind == ActionKind::kRecvBackward
             ? 1
             : -1;
}

// Each step returns false after it has recorded why.
class ActionParser {
 public:
  ActionParser(std::string_view text, Spelling& spelling)
      : text_(text), spelling_(spelling) {}

  bool Parse(Action& action) {
    if (!(Take('(') ? Pair(action) : Single(action))) return false;
    if (at_ == text_.size()) return true;
    const std::string_view rest = text_.substr(at_);
    const char* hint =
        rest[0] == ',' ? "; several cells are quoted as one" : "";
    return Fail(
        absl::StrCat(Quoted(rest), " follows ", ToString(action), hint));
  }

  size_t LengthOfFirst() {
    Action action;
    return (Take('(') ? Pair(action) : Single(action)) ? at_ : 0;
  }

  bool IsStageless() {
    if (!Kind()) return false;
    const size_t digits = at_;
    while (AtDigit()) ++at_;
    return at_ > digits && (at_ == text_.size() || Take(' '));
  }

  absl::Status status() const {
    const std::string text = Quoted(text_);
    return past_limit_ ? absl::OutOfRangeError(text + " " + fault_)
                       : absl::InvalidArgumentError(
                             text + " is not an action: " + fault_);
  }

  // Whether the text starts with a stage and a kind, and goes on with a digit
  // if the kind needs one.
  bool StartsLikeAction() {
    Take('(');
    SkipSpace();
    if (!AtDigit()) return false;
    while (AtDigit()) ++at_;
    const std::optional<ActionKind> kind = Kind();
    if (!kind) return false;
    SkipSpace();
    return IsSharding(*kind) || AtDigit();
  }

 private:
  bool Fail(std::string fault) {
    fault_ = std::move(fault);
    return false;
  }

  bool AtDigit() const {
    return at_ < text_.size() && absl::ascii_isdigit(text_[at_]);
  }
  bool Take(char c) {
    if (at_ == text_.size() || text_[at_] != c) return false;
    ++at_;
    return true;
  }
  bool SkipSpace() {
    const size_t from = at_;
    while (Take(' ')) {
    }
    return at_ != from;
  }

  bool Number(const char* what, int limit, int& value) {
    if (!AtDigit()) return Fail(absl::StrCat("it lacks a ", what, " number"));
    int64_t number = 0;
    while (AtDigit()) {
      number = number * 10 + (text_[at_++] - '0');
      if (number >= limit) {
        past_limit_ = true;
        return Fail(absl::StrFormat(
            "is past the limit: a %s number is below %d", what, limit));
      }
    }
    value = static_cast<int>(number);
    return true;
  }

  std::optional<ActionKind> Kind() {
    spelling_.inner_space |= SkipSpace();
    char upper[12];
    size_t length = 0;
    for (; at_ < text_.size() && length < sizeof(upper); ++at_) {
      const char c = text_[at_];
      const bool lower = c >= 'a' && c <= 'z';
      if (!lower && c != '_' && (c < 'A' || c > 'Z')) break;
      spelling_.lower_case |= lower;
      upper[length++] = lower ? static_cast<char>(c - 'a' + 'A') : c;
    }
    word_ = text_.substr(at_ - length, length);
    for (const auto& [name, kind] : kKinds) {
      if (name.size() != length || name[0] != upper[0] ||
          (length > 1 && name != std::string_view(upper, length))) {
        continue;
      }
      spelling_.old_backward |= kind == ActionKind::kBackward && length == 2;
      return kind;
    }
    return std::nullopt;
  }

  bool Single(Action& action) {
    if (!Number("stage", kMaxStages, action.stage)) return false;
    const std::optional<ActionKind> kind = Kind();
    if (!kind || kind == ActionKind::kOverlap) {
      return Fail(absl::StrCat(
          word_.empty() ? "it lacks a kind" : Quoted(word_) + " is not a kind",
          " (F, I, W, B, SEND_F, RECV_F, SEND_B, RECV_B, UNSHARD, RESHARD, "
          "REDUCE_GRAD, OFFLOAD or RELOAD)"));
    }
    action.kind = *kind;
    if (IsSharding(*kind)) return true;
    spelling_.inner_space |= SkipSpace();
    if (!Number("microbatch", kMaxMicrobatches, action.microbatch))
      return false;
    if (!IsMessage(*kind)) return true;
    if (Take('@')) return Number("stage", kMaxStages, action.other_stage);
    action.other_stage = action.stage + StepToNeighbour(*kind);
    return true;
  }

  bool Pair(Action& action) {
    constexpr char kForm[] =
        "a pair is a forward and then a B or an I, as in (0F7;7B3)OVERLAP_F_B";
    const auto half = [&](Action& part, char end) {
      SkipSpace();
      if (!Single(part)) return false;
      SkipSpace();
      if (end == ';' && at_ == text_.size())
        return Fail("the pair is cut in two at its semicolon");
      return Take(end) || Fail(kForm);
    };
    Action forward, backward;
    if (!half(forward, ';') || !half(backward, ')')) return false;
    action = Action::Overlap(forward, backward);
    return (Kind() == ActionKind::kOverlap &&
            forward.kind == ActionKind::kForward && IsWellFormed(action)) ||
           Fail(kForm);
  }

  const std::string_view text_;
  Spelling& spelling_;
  size_t at_ = 0;
  std::string_view word_;
  std::string fault_;
  bool past_limit_ = false;
};

}  // namespace

absl::StatusOr<Action> ParseAction(std::string_view text, Spelling* spelling) {
  Spelling unused;
  ActionParser parser(text, spelling != nullptr ? *spelling : unused);
  Action action;
  if (!parser.Parse(action)) return parser.status();
  return action;
}

bool LooksLikeAction(std::string_view text) {
  // The name of a schedule, as a title has it.
  if (absl::AsciiStrToUpper(std::string(text.substr(0, 4))) == "1F1B" &&
      (text.size() == 4 || !absl::ascii_isdigit(text[4]))) {
    return false;
  }
  Spelling unused;
  return ActionParser(text, unused).StartsLikeAction();
}

size_t LengthOfAction(std::string_view text) {
  Spelling unused;
  return ActionParser(text, unused).LengthOfFirst();
}

bool LacksItsStage(std::string_view text) {
  Spelling unused;
  return ActionParser(text, unused).IsStageless();
}

bool FacesNeighbour(const Action& message) {
  return message.other_stage ==
         int64_t{message.stage} + StepToNeighbour(message.kind);
}

bool IsWritable(const Action& action) {
  if (!IsWellFormed(action)) return false;
  bool writable = !IsMessage(action.kind) || FacesNeighbour(action) ||
                  (action.other_stage >= 0 && action.other_stage < kMaxStages);
  ForEachPart(action, [&](const Action& part) {
    writable &= part.stage >= 0 && part.stage < kMaxStages &&
                (IsSharding(part.kind) ||
                 (part.microbatch >= 0 && part.microbatch < kMaxMicrobatches));
  });
  return writable;
}

}  // namespace pipeloom
