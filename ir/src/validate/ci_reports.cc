#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "ir/src/validate/reports.h"
#include "pipeloom/ir/report.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::validation {
namespace {

std::string CommandData(const std::string& text) {
  return Printable(
      absl::StrReplaceAll(text, {{"%", "%25"}, {"\r", "%0D"}, {"\n", "%0A"}}));
}

std::string CommandProperty(const std::string& text) {
  return absl::StrReplaceAll(CommandData(text), {{":", "%3A"}, {",", "%2C"}});
}

std::string Annotation(const Validation& result,
                       const LocatedDiagnostic& finding) {
  const Diagnostic& diagnostic = finding.diagnostic;
  const Location& at = finding.location;
  std::string text = absl::StrCat("::",
                                  diagnostic.severity == Severity::kNote
                                      ? "notice"
                                      : ToString(diagnostic.severity),
                                  " ");
  if (!result.file.empty())
    absl::StrAppend(&text, "file=", CommandProperty(result.file), ",");
  if (!result.file.empty() && at.line > 0) {
    absl::StrAppendFormat(&text, "line=%d,col=%d,endColumn=%d,", at.line,
                          at.column, at.column + at.width - 1);
  }
  // The log shows only the message, so it names the place too.
  return absl::StrCat(
      text, "title=", ToString(diagnostic.code),
      "::", CommandData(PlaceName(result, at) + ": " + FullMessage(diagnostic)),
      "\n");
}

int CountOf(absl::Span<const Validation> results, Verdict verdict) {
  return std::ranges::count(results, verdict, &Validation::verdict);
}

}  // namespace

// A runner shows only the first ten errors of a step, so the files take turns.
std::string GitHubReport(absl::Span<const Validation> results) {
  std::string text;
  size_t most = 0;
  for (const Validation& result : results)
    most = std::max(most, result.findings.size());
  for (size_t turn = 0; turn < most; ++turn) {
    for (const Validation& result : results) {
      if (turn < result.findings.size())
        text += Annotation(result, result.findings[turn]);
    }
  }
  int64_t omitted = 0;
  for (const Validation& result : results) omitted += result.omitted;
  if (omitted > 0) absl::StrAppend(&text, "and ", omitted, " more error(s)\n");
  // Outside a command, a name could itself be taken for one.
  absl::StrAppendFormat(&text, "%d of %d schedule(s) valid\n",
                        CountOf(results, Verdict::kValid), results.size());
  return text;
}

std::string JUnitReport(absl::Span<const Validation> results) {
  const std::string counts =
      absl::StrFormat(R"(name="pipeloom validate" tests="%d" failures="%d" )"
                      R"(errors="%d")",
                      results.size(), CountOf(results, Verdict::kInvalid),
                      CountOf(results, Verdict::kUnchecked));
  std::string text = absl::StrFormat(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites %s>\n"
      "  <testsuite %s>\n",
      counts, counts);
  for (const Validation& result : results) {
    absl::StrAppendFormat(
        &text, "    <testcase classname=\"pipeloom.validate\" name=\"%s\">\n",
        EscapeXml(Printable(result.source)));
    const std::string body =
        EscapeXml(FormatFindings(result) + FormatVerdict(result));
    if (result.valid() || result.findings.empty()) {
      absl::StrAppend(&text, "      <system-out>", body, "</system-out>\n");
    } else {
      const Diagnostic& first = result.findings.front().diagnostic;
      const char* tag =
          result.verdict == Verdict::kInvalid ? "failure" : "error";
      absl::StrAppendFormat(
          &text, "      <%s type=\"%s\" message=\"%s\">%s</%s>\n", tag,
          ToString(first.code), EscapeXml(first.message), body, tag);
    }
    text += "    </testcase>\n";
  }
  return text + "  </testsuite>\n</testsuites>\n";
}

}  // namespace pipeloom::validation
