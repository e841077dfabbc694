#include "pipeloom/ir/report.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/src/validate/reports.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

constexpr char kBold[] = "1", kRed[] = "1;31", kGreen[] = "1;32",
               kYellow[] = "1;33", kCyan[] = "1;36";

std::string Underlined(const Location& at, bool color) {
  if (at.excerpt.empty()) return "";
  return absl::StrCat(
      "    ", at.excerpt, "\n", std::string(4 + at.indent, ' '),
      Styled("^" + std::string(at.width - 1, '~'), kGreen, color), "\n");
}

std::string FormatFinding(const Validation& result,
                          const LocatedDiagnostic& finding, bool color) {
  const Diagnostic& diagnostic = finding.diagnostic;
  const auto heading = [&](const Location& at, Severity severity) {
    const char* style = severity == Severity::kError     ? kRed
                        : severity == Severity::kWarning ? kYellow
                                                         : kCyan;
    return absl::StrCat(
        Styled(validation::PlaceName(result, at) + ":", kBold, color), " ",
        Styled(ToString(severity) + ":", style, color), " ");
  };
  std::string text = absl::StrCat(
      heading(finding.location, diagnostic.severity),
      Styled(diagnostic.message, kBold, color), " [", ToString(diagnostic.code),
      "]\n", Underlined(finding.location, color));
  for (int i = 0; i < finding.notes.size(); ++i) {
    const Location& at = finding.notes[i];
    absl::StrAppend(
        &text, heading(at, Severity::kNote), diagnostic.notes[i].message, "\n",
        at.ref == finding.location.ref ? "" : Underlined(at, color));
  }
  if (!diagnostic.remedy.empty()) {
    absl::StrAppend(&text, "  ", Styled("fix:", kGreen, color), " ",
                    diagnostic.remedy, "\n");
  }
  return text;
}

std::string AgainstBaseline(const Validation& result) {
  if (!result.comparison) return "";
  const std::string name = Printable(result.comparison->baseline);
  const std::optional<Figures>& was = result.comparison->figures;
  if (result.comparison->is_new) return "; new since " + name;
  if (!was || !result.figures) return "";
  return absl::StrCat("; since ", name, ", step ",
                      StepTrend(*was, *result.figures), ", peak memory ",
                      MemoryTrend(*was, *result.figures));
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
                    Count(result.omitted, "more error", "more errors"),
                    "; --max-diagnostics lists more\n");
  }
  return text;
}

std::string FormatVerdict(const Validation& result, bool color) {
  const std::string source = Printable(result.source);
  if (result.valid()) {
    return absl::StrFormat(
        "%s: %s (%s, %s, %s, %s; %s)%s\n", source,
        Styled("valid", kGreen, color), Count(result.ranks, "rank", "ranks"),
        Count(result.stages, "stage", "stages"),
        Count(result.microbatches, "microbatch", "microbatches"),
        Count(result.actions, "action", "actions"),
        result.is_plan ? "a checked Plan"
        : result.has_messages
            ? "messages safe under --queues " + ToString(result.queues)
            : "compute only",
        AgainstBaseline(result));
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
      Styled(result.verdict == Verdict::kInvalid ? "invalid" : "not checked",
             kRed, color),
      Count(errors, "error", "errors"), absl::StrJoin(codes, ", "));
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
    case ReportFormat::kMarkdown:
      return validation::MarkdownReport(results);
  }
  return TextReport(results, options.color);
}

}  // namespace pipeloom
