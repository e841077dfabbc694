// The report for a pull request, in GitHub's Markdown.

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "ir/src/validate/reports.h"
#include "pipeloom/ir/report.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::validation {
namespace {

// GitHub drops a job summary of over a mebibyte.
constexpr size_t kMostDetailBytes = 500'000;

// For the middle of a line, or a table's cell.
std::string MarkdownText(std::string_view raw) {
  const std::string text = Printable(raw);
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool in_word = text[i] == '_' && i > 0 &&
                         absl::ascii_isalnum(text[i - 1]) &&
                         absl::ascii_isalnum(text[i + 1]);
    if (!in_word && std::string_view("\\`*_[]#!|~$").find(text[i]) !=
                        std::string_view::npos)
      out += '\\';
    out += text[i];
  }
  // The last three would start a link or a mention.
  return absl::StrReplaceAll(out, {{"&", "&amp;"},
                                   {"<", "&lt;"},
                                   {">", "&gt;"},
                                   {"://", "\\://"},
                                   {"www.", "www\\."},
                                   {"@", "@&#8288;"}});
}

// Its fence is longer than any run of backticks inside.
std::string CodeBlock(const std::string& text) {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += fence;
  return absl::StrCat(fence, "text\n", text, fence, "\n");
}

std::string Arrow(const std::string& trend) {
  return absl::StrReplaceAll(trend, {{"->", "\u2192"}});
}

std::string VerdictCell(const Validation& result) {
  if (result.valid())
    return result.comparison && result.comparison->is_new ? "passes (new)"
                                                          : "passes";
  std::string codes;
  for (const LocatedDiagnostic& finding : result.findings) {
    const std::string code = ToString(finding.diagnostic.code);
    if (finding.diagnostic.severity == Severity::kError &&
        (codes + ",").find(" " + code + ",") == std::string::npos)
      absl::StrAppend(&codes, codes.empty() ? " " : ", ", code);
  }
  return absl::StrCat(
      result.verdict == Verdict::kInvalid ? "**fails**:" : "**not checked**:",
      codes);
}

std::string TableRow(const Validation& result) {
  std::string figures = "| | |";
  if (result.figures) {
    const Figures& now = *result.figures;
    const Figures* was = result.comparison && result.comparison->figures
                             ? &*result.comparison->figures
                             : nullptr;
    const std::string bubble = Percent(now.bubble);
    figures =
        Arrow(was == nullptr
                  ? absl::StrCat(TimeText(now, now.step), " | ",
                                 MemoryText(now.most_memory(), now.has_units),
                                 " | ", bubble, " |")
                  : absl::StrCat(StepTrend(*was, now), " | ",
                                 MemoryTrend(*was, now), " | ",
                                 Percent(was->bubble) == bubble
                                     ? ""
                                     : Percent(was->bubble) + " -> ",
                                 bubble, " |"));
  }
  return absl::StrCat("| ", MarkdownText(result.source), " | ",
                      VerdictCell(result), " | ", figures, "\n");
}

std::string Details(const Validation& result) {
  std::string text;
  if (result.comparison && !result.comparison->edits.empty()) {
    const Comparison& comparison = *result.comparison;
    text = absl::StrCat(
        "| ",
        comparison.changes == comparison.edits.size()
            ? "edit"
            : absl::StrCat("costliest of ", comparison.changes, " edits"),
        " | step | peak memory |\n|---|--:|--:|\n");
    const auto amount = [](double value) {
      return (value > 0 ? "+" : "") + Number(value);
    };
    for (const auto& [edit, cost] : comparison.edits) {
      absl::StrAppend(
          &text, "| ", MarkdownText(edit), " | ", amount(cost.step),
          cost.step_by_itself == 0
              ? ""
              : " (" + amount(cost.step_by_itself) + " by itself)",
          " | ", cost.memory > 0 ? "+" : "",
          MemoryText(cost.memory, result.figures && result.figures->has_units),
          " |\n");
    }
  }
  if (!result.findings.empty())
    absl::StrAppend(&text, text.empty() ? "" : "\n",
                    CodeBlock(FormatFindings(result)));
  if (text.empty()) return "";
  return absl::StrCat("\n#### ", MarkdownText(result.source), "\n\n", text);
}

}  // namespace

std::string MarkdownReport(absl::Span<const Validation> results) {
  const auto failed = std::ranges::count(results, false, &Validation::valid);
  std::string text = absl::StrCat(
      "### Schedules: ",
      failed == 0
          ? absl::StrCat(results.size(), " of ", results.size(), " pass")
          : absl::StrCat(failed, " of ", results.size(), " fail"),
      "\n\n");
  const auto compared = std::ranges::find_if(
      results,
      [](const Validation& result) { return result.comparison.has_value(); });
  if (compared != results.end()) {
    absl::StrAppend(&text, "Compared with ",
                    MarkdownText(compared->comparison.value().baseline),
                    ".\n\n");
  }
  text +=
      "| schedule | verdict | step | peak memory | bubble "
      "|\n|---|---|--:|--:|--:|\n";
  std::vector<const Validation*> turns;
  for (const Validation& result : results) turns.push_back(&result);
  std::ranges::stable_sort(turns, {}, &Validation::valid);
  for (const Validation* result : turns) text += TableRow(*result);
  for (const Validation* result : turns) {
    const std::string details = Details(*result);
    if (text.size() + details.size() > kMostDetailBytes)
      return text + "\nThe further details are left out for their length.\n";
    text += details;
  }
  return text;
}

}  // namespace pipeloom::validation
