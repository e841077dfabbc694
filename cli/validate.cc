#include "pipeloom/ir/validate.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/baseline.h"
#include "cli/checks.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/sources.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/layout.h"
#include "pipeloom/ir/report.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::cli {
namespace {

struct ValidateFlags {
  std::vector<std::string> sources;
  Settings settings;
  std::string config, baseline, summary;
  int max_diagnostics = kDefaultMaxDiagnostics;
  bool annotate = false;
  bool any_file = false;
  Output output;
};

absl::StatusOr<Checks> FindChecks(const ValidateFlags& flags) {
  if (!flags.config.empty()) return Checks::Read(flags.config);
  namespace fs = std::filesystem;
  std::error_code ignored;
  // Up to the top of the repository, if there is one.
  std::string up, nearest;
  for (fs::path folder = fs::current_path(ignored);;
       folder = folder.parent_path(), up += "../") {
    if (nearest.empty() && fs::exists(folder / kChecksFile, ignored))
      nearest = up + kChecksFile;
    const bool is_top = fs::exists(folder / ".git", ignored);
    if (!nearest.empty() && (is_top || up.empty()))
      return Checks::Read(nearest);
    if (is_top || folder == folder.parent_path()) break;
  }
  if (!flags.sources.empty()) return Checks();
  return absl::InvalidArgumentError(absl::StrCat(
      "a SCHEDULE is required, since this folder has no ", kChecksFile));
}

absl::Status CheckUsage(const ValidateFlags& flags, const Checks& checks,
                        std::vector<std::string> inputs) {
  if (std::ranges::count(inputs, "-") > 1)
    return absl::InvalidArgumentError("standard input can be read only once");
  for (const std::string& input : checks.Inputs()) inputs.push_back(input);
  for (const std::string& file : FilesOf(flags.settings))
    inputs.push_back(file);
  return flags.output.Check(inputs, flags.summary);
}

// `models` has those that were loaded, since standard input can be read once.
absl::StatusOr<ValidateOptions> OptionsOf(const Settings& settings,
                                          const Settings& flags,
                                          ValidateOptions options,
                                          std::map<Settings, Model>& models) {
  PIPELOOM_RETURN_IF_ERROR(Apply(settings, /*are_flags=*/false, options));
  Settings of_model = settings;
  std::erase_if(of_model, [](const auto& setting) {
    return std::ranges::count(kModelKeys, setting.first) == 0;
  });
  if (!models.contains(of_model)) {
    const bool are_flags = std::ranges::any_of(
        kModelKeys, [&](const char* key) { return flags.contains(key); });
    PIPELOOM_ASSIGN_OR_RETURN(models[of_model],
                              Model::Load(of_model, are_flags));
  }
  options.costs = models[of_model].costs;
  options.model = models[of_model].layered;
  PIPELOOM_RETURN_IF_ERROR(CheckUnitOfBudget(settings, options));
  return options;
}

// Today's layers, split as the baseline's `settings` and its files say. Nothing
// if that is today's split, or is not there to be read.
std::optional<LayeredModel> OldModel(const LayeredModel& now,
                                     const Settings& settings,
                                     const std::string& baseline) {
  LayeredModel old = {
      now.layers, std::nullopt,
      settings.contains("recompute") && settings.at("recompute") == "true"};
  if (settings.contains("layout") || settings.contains("split")) {
    const absl::StatusOr<LayerSplit> split =
        settings.contains("layout")
            ? ParseLayout(settings.at("layout"), now.layers)
            : ParseLayerSplit(
                  ReadOld(baseline, settings.at("split")).value_or(""));
    if (!split.ok()) return std::nullopt;
    old.split = *split;
  }
  const bool is_same = old.split == now.split && old.recompute == now.recompute;
  return is_same || !settings.contains("layers") ? std::nullopt
                                                 : std::optional(old);
}

absl::StatusOr<Exit> RunValidate(const ValidateFlags& flags) {
  static const std::map<std::string, ReportFormat> kFormats = {
      {"text", ReportFormat::kText},     {"json", ReportFormat::kJson},
      {"github", ReportFormat::kGitHub}, {"sarif", ReportFormat::kSarif},
      {"junit", ReportFormat::kJUnit},   {"markdown", ReportFormat::kMarkdown}};
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  ValidateOptions common{.max_diagnostics = flags.max_diagnostics,
                         .figures = format == "json" || format == "markdown" ||
                                    !flags.summary.empty()};
  PIPELOOM_RETURN_IF_ERROR(Apply(flags.settings, /*are_flags=*/true, common));
  PIPELOOM_ASSIGN_OR_RETURN(const Checks checks, FindChecks(flags));
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> sources,
      flags.sources.empty() ? checks.Sources() : flags.sources);
  PIPELOOM_RETURN_IF_ERROR(CheckUsage(flags, checks, sources));
  const std::string& baseline = flags.baseline;
  if (baseline.empty() && (flags.settings.contains("max_slowdown") ||
                           flags.settings.contains("max_memory_growth")))
    Warn("a tolerance is given, but no --baseline, so nothing is compared");

  const bool reports = !flags.annotate || flags.output.to_file() ||
                       (flags.output.has_format() && format != "github");
  const bool streaming = reports && format == "text" && !flags.output.to_file();
  const bool color = flags.output.color();
  std::vector<Validation> results;
  std::map<Settings, Model> models;
  Exit exit = Exit::kSuccess;
  for (const std::string& source : sources) {
    if (flags.any_file && IsAnotherKindOfFile(source)) continue;
    PIPELOOM_ASSIGN_OR_RETURN(
        ValidateOptions options,
        OptionsOf(Overridden(checks.SettingsOf(source), flags.settings),
                  flags.settings, common, models));
    if (options.model) WarnOfUnusedSplit(*options.model, source);
    if (options.model && !baseline.empty()) {
      options.baseline_model = OldModel(
          *options.model,
          Overridden(checks.In(baseline).SettingsOf(source), flags.settings),
          baseline);
    }
    PIPELOOM_ASSIGN_OR_RETURN(results.emplace_back(),
                              flags.any_file || flags.sources.empty()
                                  ? ValidateAnyFile(source, options, baseline)
                                  : ValidateSource(source, options, baseline));
    const Validation& result = results.back();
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
    // A runner reads both streams, and a report needs one to itself.
    PIPELOOM_RETURN_IF_ERROR(WriteFile(
        reports && !streaming && !flags.output.to_file() ? "/dev/stderr" : "-",
        FormatReport(results, {ReportFormat::kGitHub})));
  }
  if (reports && !streaming) {
    PIPELOOM_RETURN_IF_ERROR(
        flags.output.Write(FormatReport(results, {kFormats.at(format)})));
  }
  if (!flags.summary.empty()) {
    PIPELOOM_RETURN_IF_ERROR(AppendLine(
        flags.summary, FormatReport(results, {ReportFormat::kMarkdown})));
  }
  return exit;
}

}  // namespace

Command AddValidate(CLI::App& parent) {
  CLI::App* app = parent.add_subcommand(
      "validate",
      "Check that schedules cannot hang, keep to budgets and are no worse");
  const auto flags = std::make_shared<ValidateFlags>();
  const auto add = [&](const std::string& key, const char* type,
                       const char* help) {
    return app
        ->add_option_function<std::string>(
            NameOfSetting(key, /*is_flag=*/true),
            [flags, key](const std::string& text) {
              flags->settings[key] = text;
            },
            help)
        ->type_name(type);
  };
  app->add_option("SCHEDULE", flags->sources, kScheduleHelp);
  add("queues", "MODEL",
      "Which messages share a queue; the default, rank, is the strictest")
      ->check(CLI::IsMember({"rank", "pair", "direction", "none"}));
  add("runtime", "RUNTIME",
      "With pytorch, also refuse what PyTorch rejects or misreads")
      ->check(CLI::IsMember({"pipeloom", "pytorch"}));
  add("expect", "p=P,m=M,v=V",
      "The ranks, microbatches and stages per rank, or some of them");
  AddModelFlags(*app, flags->settings);
  add("max_memory", "X",
      "The most that any rank may hold, such as 80GB, or in the costs' own "
      "unit");
  add("max_bubble", "X",
      "The busiest rank's largest idle share, such as 0.25 or 25%");
  app->add_option("--baseline", flags->baseline,
                  "A git revision or a folder: fail a file that is slower or "
                  "larger than there")
      ->type_name("REVISION")
      ->check(RefuseEmpty);
  add("max_slowdown", "X",
      "What the step may grow by, such as 2%; the default is 0");
  add("max_memory_growth", "X",
      "What the peak memory may grow by; the default is 0");
  app->add_option("--config", flags->config,
                  absl::StrCat("Each file's costs and budgets; the default is ",
                               kChecksFile))
      ->type_name("FILE")
      ->check(RefuseEmpty);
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
  app->add_option("--summary", flags->summary,
                  "Add the Markdown report to the end of this file")
      ->type_name("FILE")
      ->check(RefuseEmpty);
  flags->output.AddFormatTo(
      *app, {"text", "json", "github", "sarif", "junit", "markdown"});
  flags->output.AddFileTo(*app);
  return {app, [flags] { return RunValidate(*flags); }};
}

}  // namespace pipeloom::cli
