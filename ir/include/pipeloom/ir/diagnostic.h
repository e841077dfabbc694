// One finding about a schedule: what is wrong, where, and what to do about it.

#ifndef PIPELOOM_IR_DIAGNOSTIC_H_
#define PIPELOOM_IR_DIAGNOSTIC_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Only errors make a schedule invalid.
enum class Severity { kError, kWarning, kNote };

enum class DiagnosticCode {
  kUnreadable,        // the file cannot be read, or the name is unknown
  kSyntax,            // not a schedule, or not an action
  kVersion,           // written by a newer release
  kLimit,             // past one of limits.h
  kPlacement,         // a stage on two ranks, a rank without one, a bad skip
  kMissingAction,     // work that is never done
  kDuplicateAction,   // work that is done twice
  kOrder,             // an action before one that it needs, on one rank
  kUnmatchedMessage,  // a send or a receive without its other end
  kMessageMismatch,   // a send that meets another message's receive
  kDeadlock,          // ranks that wait for each other
  kExpectation,       // other sizes than the ones expected
  kCosts,             // the costs do not fit the schedule
  kMemory,            // over the memory budget
  kBubble,            // over the bubble budget
  kRuntime,           // the chosen runtime would reject or misread it
  kForwardOnly,       // a note: there is no backward at all
  kSlowdown,          // slower than its baseline
  kMemoryGrowth,      // larger than its baseline
  kBaseline,          // no error: the baseline is at fault, or of another size
  kPlan,              // a Plan that its checker refuses
};

// "error", "warning" or "note".
std::string ToString(Severity severity);
// "missing-action", "deadlock", ...
std::string ToString(DiagnosticCode code);

// A range of bytes in a file's decoded text.
struct TextSpan {
  size_t offset = 0;
  size_t length = 0;
};

struct Note {
  std::string message;
  ActionRef at;
};

struct Diagnostic {
  DiagnosticCode code = DiagnosticCode::kSyntax;
  Severity severity = Severity::kError;
  std::string message;
  // The action at fault. Its index is kNone for a fault of a whole rank, and
  // its rank too for a fault of the whole schedule.
  ActionRef at;
  // Set instead, for text that did not become an action.
  std::optional<TextSpan> span;
  // The other actions involved.
  std::vector<Note> notes;
  std::string remedy;
  // For a deadlock: each action waits for the next, the last for the first.
  std::vector<ActionRef> cycle;
};

// The message with its place and code, then a line for each note and one for
// the remedy.
std::string ToString(const Diagnostic& diagnostic);

inline constexpr int kDefaultMaxDiagnostics = 20;

// Keeps the first few errors and counts the rest.
class DiagnosticList {
 public:
  // At least one is always kept.
  explicit DiagnosticList(int capacity = kDefaultMaxDiagnostics)
      : capacity_(capacity) {}

  // Calls `make`, which returns a Diagnostic, only if there is room for it.
  template <typename Make>
  void Add(Make&& make) {
    if (kept_.empty() || std::cmp_less(kept_.size(), capacity_)) {
      kept_.push_back(make());
    } else {
      ++omitted_;
    }
  }

  bool empty() const { return kept_.empty(); }
  const std::vector<Diagnostic>& kept() const { return kept_; }
  std::vector<Diagnostic>& kept() { return kept_; }
  int64_t omitted() const { return omitted_; }

 private:
  int capacity_;
  std::vector<Diagnostic> kept_;
  int64_t omitted_ = 0;
};

}  // namespace pipeloom

#endif  // PIPELOOM_IR_DIAGNOSTIC_H_
