#include "pipeloom/ir/diagnostic.h"

#include <string>

#include "absl/strings/str_cat.h"

namespace pipeloom {

std::string ToString(Severity severity) {
  if (severity == Severity::kError) return "error";
  return severity == Severity::kWarning ? "warning" : "note";
}

std::string ToString(DiagnosticCode code) {
  switch (code) {
    case DiagnosticCode::kUnreadable:
      return "unreadable";
    case DiagnosticCode::kSyntax:
      return "syntax";
    case DiagnosticCode::kVersion:
      return "version";
    case DiagnosticCode::kLimit:
      return "limit";
    case DiagnosticCode::kPlacement:
      return "placement";
    case DiagnosticCode::kMissingAction:
      return "missing-action";
    case DiagnosticCode::kDuplicateAction:
      return "duplicate-action";
    case DiagnosticCode::kOrder:
      return "order";
    case DiagnosticCode::kUnmatchedMessage:
      return "unmatched-message";
    case DiagnosticCode::kMessageMismatch:
      return "message-mismatch";
    case DiagnosticCode::kDeadlock:
      return "deadlock";
    case DiagnosticCode::kExpectation:
      return "expectation";
    case DiagnosticCode::kCosts:
      return "costs";
    case DiagnosticCode::kMemory:
      return "memory";
    case DiagnosticCode::kBubble:
      return "bubble";
    case DiagnosticCode::kRuntime:
      return "runtime";
    case DiagnosticCode::kForwardOnly:
      return "forward-only";
    case DiagnosticCode::kSlowdown:
      return "slowdown";
    case DiagnosticCode::kMemoryGrowth:
      return "memory-growth";
    case DiagnosticCode::kBaseline:
      return "baseline";
    case DiagnosticCode::kPlan:
      return "plan";
  }
  return "?";
}

std::string ToString(const Diagnostic& diagnostic) {
  std::string text;
  if (diagnostic.at.rank != kNone) {
    absl::StrAppend(&text, "rank ", diagnostic.at.rank);
    if (diagnostic.at.index != kNone)
      absl::StrAppend(&text, ", action ", diagnostic.at.index);
    text += ": ";
  }
  absl::StrAppend(&text, diagnostic.message, " [", ToString(diagnostic.code),
                  "]");
  for (const Note& note : diagnostic.notes)
    absl::StrAppend(&text, "\n  note: ", note.message);
  if (!diagnostic.remedy.empty())
    absl::StrAppend(&text, "\n  fix: ", diagnostic.remedy);
  return text;
}

}  // namespace pipeloom
