#include "pipeloom/ir/validate.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/sources.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/report.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/schedules/registry.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

struct ValidateFlags {
  std::vector<std::string> sources;
  std::string queues = "rank";
  std::string runtime = "pipeloom";
  std::string expect, max_memory, max_bubble;
  int max_diagnostics = kDefaultMaxDiagnostics;
  bool annotate = false;
  bool any_file = false;
  CostsFlag costs;
  Output output;
};

// An empty value is an error: an unset shell variable must not lift a budget.
absl::StatusOr<std::optional<double>> ParseBudget(const CLI::App& app,
                                                  const std::string& flag,
                                                  const std::string& text) {
  if (app.count(flag) == 0) return std::optional<double>();
  const bool percent = flag == "--max-bubble" && text.ends_with('%');
  double value = 0;
  if (!absl::SimpleAtod(text.substr(0, text.size() - percent), &value)) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag, ": ", Quoted(text), " is not a number"));
  }
  return std::optional<double>(percent ? value / 100 : value);
}

absl::StatusOr<ValidateOptions> ToOptions(const CLI::App& app,
                                          const ValidateFlags& flags) {
  ValidateOptions options{.runtime = flags.runtime == "pytorch"
                                         ? Runtime::kPyTorch
                                         : Runtime::kPipeloom,
                          .max_diagnostics = flags.max_diagnostics};
  PIPELOOM_ASSIGN_OR_RETURN(options.queues, ParseQueues(flags.queues));
  PIPELOOM_ASSIGN_OR_RETURN(options.costs, flags.costs.Load());
  PIPELOOM_ASSIGN_OR_RETURN(options.max_memory,
                            ParseBudget(app, "--max-memory", flags.max_memory));
  PIPELOOM_ASSIGN_OR_RETURN(options.max_bubble,
                            ParseBudget(app, "--max-bubble", flags.max_bubble));
  if (app.count("--expect") > 0) {
    const absl::StatusOr<ScheduleSize> size = ParseScheduleSize(flags.expect);
    if (!size.ok()) return WithPlace("--expect", size.status());
    if (*size == ScheduleSize{})
      return absl::InvalidArgumentError("--expect needs p, m or v, as in p=4");
    options.expect = {size->ranks, size->microbatches, size->stages_per_rank};
  }
  PIPELOOM_RETURN_IF_ERROR(CheckOptions(options));
  return options;
}

absl::StatusOr<Exit> Run(const CLI::App& app, const ValidateFlags& flags) {
  static const std::map<std::string, ReportFormat> kFormats = {
      {"text", ReportFormat::kText},
      {"json", ReportFormat::kJson},
      {"github", ReportFormat::kGitHub},
      {"sarif", ReportFormat::kSarif},
      {"junit", ReportFormat::kJUnit}};
  if (std::ranges::count(flags.sources, "-") > 1)
    return absl::InvalidArgumentError("standard input can be read only once");
  PIPELOOM_ASSIGN_OR_RETURN(const ValidateOptions options,
                            ToOptions(app, flags));
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  std::vector<std::string> inputs = flags.sources;
  inputs.push_back(flags.costs.path());
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  const bool reports = !flags.annotate || flags.output.to_file() ||
                       (flags.output.has_format() && format != "github");
  const bool streaming = reports && format == "text" && !flags.output.to_file();
  const bool color = flags.output.color();
  std::vector<Validation> results;
  Exit exit = Exit::kSuccess;
  for (const std::string& source : flags.sources) {
    if (flags.any_file && IsAnotherKindOfFile(source)) continue;
    const Validation& result =
        results.emplace_back(flags.any_file ? ValidateAnyFile(source, options)
                                            : ValidateSource(source, options));
    const bool checked = result.verdict != Verdict::kUnchecked;
    if (!result.valid())
      exit = std::max(exit, checked ? Exit::kNegative : Exit::kBadInput);
    if (!streaming) continue;
    // A fault in a schedule is a result; input that cannot be read is an error.
    if (!checked) std::cerr << FormatFindings(result);
    PIPELOOM_RETURN_IF_ERROR(
        flags.output.Write((checked ? FormatFindings(result, color) : "") +
                           FormatVerdict(result, color)));
  }
  if (flags.annotate) {
    PIPELOOM_RETURN_IF_ERROR(
        WriteFile("-", FormatReport(results, {ReportFormat::kGitHub})));
  }
  if (reports && !streaming) {
    PIPELOOM_RETURN_IF_ERROR(
        flags.output.Write(FormatReport(results, {kFormats.at(format)})));
  }
  return exit;
}

}  // namespace

Command AddValidate(CLI::App& parent) {
  CLI::App* app = parent.add_subcommand(
      "validate", "Check that schedules are complete and cannot hang");
  const auto flags = std::make_shared<ValidateFlags>();
  app->add_option("SCHEDULE", flags->sources, kScheduleHelp)->required();
  app->add_option("--queues", flags->queues,
                  "Which messages share a queue; the default, rank, is the "
                  "strictest")
      ->type_name("MODEL")
      ->check(CLI::IsMember({"rank", "pair", "direction", "none"}));
  app->add_option("--runtime", flags->runtime,
                  "With pytorch, also refuse what PyTorch rejects or misreads")
      ->type_name("RUNTIME")
      ->check(CLI::IsMember({"pipeloom", "pytorch"}));
  app->add_option(
         "--expect", flags->expect,
         "The ranks, microbatches and stages per rank, or some of them")
      ->type_name("p=P,m=M,v=V");
  flags->costs.AddTo(*app);
  app->add_option("--max-memory", flags->max_memory,
                  "The most that any rank may hold, in the costs' unit")
      ->type_name("X");
  app->add_option("--max-bubble", flags->max_bubble,
                  "The busiest rank's largest idle share, such as 0.25 or 25%")
      ->type_name("X");
  app->add_option("--max-diagnostics", flags->max_diagnostics,
                  "The most errors to list for each schedule")
      ->type_name("N")
      ->check(RefuseOddNumber)
      ->check(CLI::Range(1, 10'000))
      ->capture_default_str();
  app->add_flag("--any-file", flags->any_file,
                "Pass over costs and other JSON, and give a pattern a size");
  app->add_flag("--annotate", flags->annotate,
                "Print GitHub's annotations, beside any report");
  flags->output.AddFormatTo(*app, {"text", "json", "github", "sarif", "junit"});
  flags->output.AddFileTo(*app);
  return {app, [app, flags] { return Run(*app, *flags); }};
}

}  // namespace pipeloom::cli
