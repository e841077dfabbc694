// The writers behind FormatReport(). Not a public interface.

#ifndef PIPELOOM_IR_SRC_VALIDATE_REPORTS_H_
#define PIPELOOM_IR_SRC_VALIDATE_REPORTS_H_

#include <nlohmann/json.hpp>
#include <string>

#include "absl/types/span.h"
#include "pipeloom/ir/validate.h"

namespace pipeloom::validation {

// Such as "a.csv:2:17", or "1f1b:p=2,m=2, rank 1" where there is no text.
std::string PlaceName(const Validation& result, const Location& location);

// The message, then a line for each note and one for the remedy.
std::string FullMessage(const Diagnostic& diagnostic);

inline std::string Dump(const nlohmann::ordered_json& json) {
  return json.dump(2, ' ', false,
                   nlohmann::ordered_json::error_handler_t::replace) +
         "\n";
}

std::string JsonReport(absl::Span<const Validation> results);
std::string SarifReport(absl::Span<const Validation> results);
std::string GitHubReport(absl::Span<const Validation> results);
std::string MarkdownReport(absl::Span<const Validation> results);
std::string JUnitReport(absl::Span<const Validation> results);

}  // namespace pipeloom::validation

#endif  // PIPELOOM_IR_SRC_VALIDATE_REPORTS_H_
