#include "pipeloom/ir/report.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/text.h"
#include "pipeloom/ir/validation/reports.h"

namespace pipeloom {
namespace {

constexpr char kBold[] = "1", kRed[] = "1;31", kGreen[] = "1;32",
               kYellow[] = "1;33", kCyan[] = "1;36";

std::string Paint(const std::string& text, const char* style, bool color) {
  return color ? absl::StrCat("\033[", style, "m", text, "\033[0m") : text;
}

std::string Counted(int64_t count, const char* one, const char* many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

std::string Underlined(const Location& at, bool color) {
  if (at.excerpt.empty()) return "";
  return absl::StrCat(
      "    ", at.excerpt, "\n", std::string(4 + at.indent, ' '),
      Paint("^" + std::string(at.width - 1, '~'), kGreen, color), "\n");
}

std::string FormatFinding(const Validation& result,
                          const LocatedDiagnostic& finding, bool color) {
  const Diagnostic& diagnostic = finding.diagnostic;
  const auto heading = [&](const Location& at, Severity severity) {
    const char* style = severity == Severity::kError     ? kRed
                        : severity == Severity::kWarning ? kYellow
                                                         : kCyan;
    return absl::StrCat(
        Paint(validation::PlaceName(result, at) + ":", kBold, color), " ",
        Paint(ToString(severity) + ":", style, color), " ");
  };
  std::string text = absl::StrCat(
      heading(finding.location, diagnostic.severity),
      Paint(diagnostic.message, kBold, color), " [", ToString(diagnostic.code),
      "]\n", Underlined(finding.location, color));
  for (int i = 0; i < finding.notes.size(); ++i) {
    const Location& at = finding.notes[i];
    absl::StrAppend(
        &text, heading(at, Severity::kNote), diagnostic.notes[i].message, "\n",
        at.ref == finding.location.ref ? "" : Underlined(at, color));
  }
  if (!diagnostic.remedy.empty()) {
    absl::StrAppend(&text, "  ", Paint("fix:", kGreen, color), " ",
                    diagnostic.remedy, "\n");
  }
  return text;
}

std::string TextReport(absl::Span<const Validation> results, bool color) {
  std::string text;
  for (const Validation& result : results)
    text += FormatFindings(result, color) + FormatVerdict(result, color);
  return text;
}

}  // namespace

namespace validation {

std::string PlaceName(const Validation& result, const Location& location) {
  std::string source = Printable(result.source);
  if (location.line > 0)
    return absl::StrCat(source, ":", location.line, ":", location.column);
  if (location.ref.rank == kNone) return source;
  return absl::StrCat(source, ", rank ", location.ref.rank,
                      location.ref.index == kNone
                          ? ""
                          : absl::StrCat(", action ", location.ref.index));
}

std::string FullMessage(const Diagnostic& diagnostic) {
  std::string text = diagnostic.message;
  for (const Note& note : diagnostic.notes) text += "\nnote: " + note.message;
  if (!diagnostic.remedy.empty()) text += "\nfix: " + diagnostic.remedy;
  return text;
}

}  // namespace validation

std::string FormatFindings(const Validation& result, bool color) {
  std::string text;
  for (const LocatedDiagnostic& finding : result.findings)
    text += FormatFinding(result, finding, color);
  if (result.omitted > 0) {
    absl::StrAppend(&text, Printable(result.source), ": and ",
                    Counted(result.omitted, "more error", "more errors"),
                    "; --max-diagnostics lists more\n");
  }
  return text;
}

std::string FormatVerdict(const Validation& result, bool color) {
  const std::string source = Printable(result.source);
  if (result.valid()) {
    return absl::StrFormat(
        "%s: %s (%s, %s, %s, %s; %s)\n", source, Paint("valid", kGreen, color),
        Counted(result.ranks, "rank", "ranks"),
        Counted(result.stages, "stage", "stages"),
        Counted(result.microbatches, "microbatch", "microbatches"),
        Counted(result.actions, "action", "actions"),
        result.has_messages
            ? "messages safe under --queues " + ToString(result.queues)
            : "compute only");
  }
  int64_t errors = result.omitted;
  std::vector<std::string> codes;
  for (const LocatedDiagnostic& finding : result.findings) {
    if (finding.diagnostic.severity != Severity::kError) continue;
    ++errors;
    const std::string code = ToString(finding.diagnostic.code);
    if (std::ranges::count(codes, code) == 0) codes.push_back(code);
  }
  return absl::StrFormat(
      "%s: %s (%s: %s)\n", source,
      Paint(result.verdict == Verdict::kInvalid ? "invalid" : "not checked",
            kRed, color),
      Counted(errors, "error", "errors"), absl::StrJoin(codes, ", "));
}

std::string FormatReport(absl::Span<const Validation> results,
                         const ReportOptions& options) {
  switch (options.format) {
    case ReportFormat::kText:
      break;
    case ReportFormat::kJson:
      return validation::JsonReport(results);
    case ReportFormat::kGitHub:
      return validation::GitHubReport(results);
    case ReportFormat::kSarif:
      return validation::SarifReport(results);
    case ReportFormat::kJUnit:
      return validation::JUnitReport(results);
  }
  return TextReport(results, options.color);
}

}  // namespace pipeloom
