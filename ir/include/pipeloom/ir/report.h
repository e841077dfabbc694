// The results of validation, for people and for CI systems.

#ifndef PIPELOOM_IR_REPORT_H_
#define PIPELOOM_IR_REPORT_H_

#include <string>

#include "absl/types/span.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom {

enum class ReportFormat {
  kText,      // as a compiler reports
  kJson,      // {"results": [{"source", "valid", "diagnostics": [...]}]}
  kGitHub,    // workflow commands, which become annotations
  kSarif,     // SARIF 2.1.0
  kJUnit,     // a test case for each schedule
  kMarkdown,  // a table for a pull request, with the costliest edits
};

struct ReportOptions {
  ReportFormat format = ReportFormat::kText;
  // For text: use a terminal's colours.
  bool color = false;
};

// Names and cells from the input are escaped as the format needs.
std::string FormatReport(absl::Span<const Validation> results,
                         const ReportOptions& options = {});

// The two parts of one result's text: its findings, and then one line with its
// verdict.
std::string FormatFindings(const Validation& result, bool color = false);
std::string FormatVerdict(const Validation& result, bool color = false);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_REPORT_H_
