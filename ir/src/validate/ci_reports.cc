#include <algorithm>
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
  return absl::StrReplaceAll(text,
                             {{"%", "%25"}, {"\r", "%0D"}, {"\n", "%0A"}});
}

std::string CommandProperty(const std::string& text) {
  return absl::StrReplaceAll(CommandData(text), {{":", "%3A"}, {",", "%2C"}});
}

int CountOf(absl::Span<const Validation> results, Verdict verdict) {
  return std::ranges::count(results, verdict, &Validation::verdict);
}

}  // namespace

std::string GitHubReport(absl::Span<const Validation> results) {
  std::string text;
  for (const Validation& result : results) {
    for (const LocatedDiagnostic& finding : result.findings) {
      const Diagnostic& diagnostic = finding.diagnostic;
      const Location& at = finding.location;
      absl::StrAppend(&text, "::",
                      diagnostic.severity == Severity::kNote
                          ? "notice"
                          : ToString(diagnostic.severity),
                      " ");
      if (result.is_file)
        absl::StrAppend(&text, "file=", CommandProperty(result.source), ",");
      if (result.is_file && at.line > 0) {
        absl::StrAppendFormat(&text, "line=%d,col=%d,endColumn=%d,", at.line,
                              at.column, at.column + at.width - 1);
      }
      // The log shows only the message, so it names the place too.
      absl::StrAppend(
          &text, "title=", ToString(diagnostic.code), "::",
          CommandData(PlaceName(result, at) + ": " + FullMessage(diagnostic)),
          "\n");
    }
    if (result.omitted > 0)
      absl::StrAppend(&text, "and ", result.omitted, " more error(s)\n");
  }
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
