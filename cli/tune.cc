#include "pipeloom/schedules/tune.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/split_files.h"
#include "cli/tune_report.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/viz/print.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

struct TuneFlags {
  const CLI::App* app = nullptr;
  ScheduleSize size;
  TuneOptions options;
  std::string objective = "step";
  std::string layers;
  std::string start;
  std::string report;
  std::string max_memory;
  std::string max_host_memory;
  CostsFlag costs;
  Output output;

  bool Has(const char* flag) const { return app->count(flag) > 0; }
};

std::atomic<bool> interrupted = false;

// The first Ctrl-C ends the search, and a second ends the program.
void OnInterrupt(int signal) {
  interrupted = true;
  std::signal(signal, SIG_DFL);
}

// One line that is rewritten on a terminal, or else a line every two seconds.
class ProgressLine {
 public:
  void Show(const TuneProgress& progress, const std::string& objective) {
    if (progress.seconds < next_) return;
    next_ = progress.seconds + (terminal_ ? 0 : 2);
    const std::string line = absl::StrFormat(
        "tuning: %.1f s, %d iterations, best %s %.8g", progress.seconds,
        progress.iterations, objective, progress.best);
    Clear();
    std::cerr << line << (terminal_ ? "" : "\n");
    if (terminal_) shown_ = line.size();
  }

  void Clear() {
    if (shown_ > 0) std::cerr << "\r" << std::string(shown_, ' ') << "\r";
    shown_ = 0;
  }

 private:
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  double next_ = 0.2;
  size_t shown_ = 0;
};

bool TunesInPlace(const TuneFlags& flags) {
  return flags.Has("--start") && IsScheduleFile(flags.start) &&
         Replaces(flags.output.path(), flags.start);
}

// Refuses, before the search, a start that would lose something or that the
// flags contradict.
absl::StatusOr<Schedule> LoadStart(const TuneFlags& flags,
                                   OutputFormat format) {
  PIPELOOM_ASSIGN_OR_RETURN(Schedule start, LoadAndWarn(flags.start));
  start.name = DisplayName(flags.start);
  const ScheduleSize& size = flags.size;
  for (const auto& [flag, agrees] :
       {std::pair{"--ranks", size.ranks == start.num_ranks()},
        {"--microbatches", size.microbatches == start.num_microbatches},
        {"--stages-per-rank",
         int64_t{size.stages_per_rank} * start.num_ranks() ==
             start.num_stages()}}) {
    if (!flags.Has(flag) || agrees) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s does not fit %s, which has %d ranks, %d stages and %d microbatches",
        flag, start.name, start.num_ranks(), start.num_stages(),
        start.num_microbatches));
  }
  if (std::ranges::any_of(start.rows, [](const std::vector<Action>& row) {
        return std::ranges::any_of(row, IsSharding, &Action::kind);
      })) {
    const std::string loss =
        "the result will lack the sharding actions of " + start.name;
    if (TunesInPlace(flags))
      return absl::InvalidArgumentError(loss + "; write another file");
    Warn(loss + "; `pipeloom print --runtime pytorch` adds them");
  }
  if (TunesInPlace(flags)) {
    PIPELOOM_ASSIGN_OR_RETURN(const std::string bytes,
                              PrintSchedule(start, {.format = format}));
    PIPELOOM_RETURN_IF_ERROR(KeepRemarks(flags.output.path(), bytes).status());
  }
  return start;
}

absl::Status WriteResult(const TuneFlags& flags, OutputFormat format,
                         bool comms, const std::optional<SplitFiles>& beside,
                         const TuneResult& result) {
  const Output& output = flags.output;
  PIPELOOM_ASSIGN_OR_RETURN(
      std::string schedule,
      PrintSchedule(result.schedule, {.format = format,
                                      .comms = comms,
                                      .costs = result.costs,
                                      .text = {output.width(), output.color(),
                                               output.height()}}));
  if (TunesInPlace(flags)) {
    PIPELOOM_ASSIGN_OR_RETURN(schedule,
                              KeepRemarks(flags.output.path(), schedule));
  }
  std::vector<FileToWrite> files;
  files.push_back(FileOfBytes(output.path(), std::move(schedule)));
  std::string report = TuneReportAsText(result);
  if (beside) {
    files.push_back(
        FileOfBytes(beside->ranges, SerializeLayerSplit(result.split)));
    files.push_back(FileOfBytes(beside->costs, SerializeCosts(result.costs)));
    absl::StrAppend(&report, "The layer ranges are in ",
                    Printable(beside->ranges), ", and the stages' costs in ",
                    Printable(beside->costs), ".\n");
  }
  if (flags.Has("--report"))
    files.push_back(FileOfBytes(flags.report, TuneReportAsJson(result)));
  PIPELOOM_RETURN_IF_ERROR(WriteFiles(files));
  if (output.to_file()) return Output().Write(report);
  if (format == OutputFormat::kText) return output.Write("\n" + report);
  // Standard output holds the schedule alone, for the next program to read.
  std::cerr << report;
  return absl::OkStatus();
}

absl::Status ReadLimits(const TuneFlags& flags, const Costs& costs,
                        TuneOptions& options) {
  for (const auto& [flag, text, value] :
       {std::tuple("--max-memory", &flags.max_memory, &options.max_memory),
        {"--max-host-memory", &flags.max_host_memory,
         &options.max_host_memory}}) {
    if (!flags.Has(flag)) continue;
    const absl::StatusOr<MemoryLimit> limit = ParseMemoryLimit(*text);
    if (!limit.ok()) return WithPlace(flag, limit.status());
    PIPELOOM_RETURN_IF_ERROR(CheckUnits(*limit, costs));
    *value = limit->value;
  }
  if (!options.offload) return absl::OkStatus();
  if (!flags.Has("--max-memory") && !flags.Has("--start"))
    Warn("without --max-memory all is kept, and nothing is offloaded");
  if (costs.offload.is_zero())
    Warn("the costs lack \"offload\", so copies are taken to need no time");
  return absl::OkStatus();
}

absl::StatusOr<Exit> RunTune(const TuneFlags& flags) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string name, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(const OutputFormat format, ParseOutputFormat(name));
  for (const char* flag : {"--ranks", "--microbatches"}) {
    if (!flags.Has(flag) && !flags.Has("--start"))
      return absl::InvalidArgumentError(
          absl::StrCat(flag, " is required, or else --start"));
  }
  if (flags.Has("--stages-per-rank") && !flags.Has("--start"))
    PIPELOOM_RETURN_IF_ERROR(CheckSize(flags.size));
  if (flags.Has("--report") && (flags.report.empty() || flags.report == "-"))
    return absl::InvalidArgumentError("cannot write " + Quoted(flags.report) +
                                      ": it does not name a file");
  std::optional<SplitFiles> beside;
  if (format == OutputFormat::kCsv || format == OutputFormat::kJson ||
      format == OutputFormat::kProto) {
    PIPELOOM_ASSIGN_OR_RETURN(
        beside, FindSplitFiles(flags.output.path(), flags.Has("--layers"),
                               flags.costs.path()));
  }
  const SplitFiles paths = beside.value_or(SplitFiles());
  PIPELOOM_RETURN_IF_ERROR(CheckOutputs(
      {flags.output.path(), flags.report, paths.ranges, paths.costs},
      {flags.layers, flags.costs.path(),
       flags.Has("--start") && !TunesInPlace(flags) ? FileOfSource(flags.start)
                                                    : ""}));
  std::optional<Schedule> start;
  if (flags.Has("--start")) {
    PIPELOOM_ASSIGN_OR_RETURN(start, LoadStart(flags, format));
  }
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, flags.costs.Load());
  LayerCosts layers;
  if (flags.Has("--layers")) {
    PIPELOOM_ASSIGN_OR_RETURN(layers, ReadLayerCosts(flags.layers));
  }

  ProgressLine line;
  TuneOptions options = flags.options;
  options.objective =
      flags.objective == "span" ? Objective::kSpan : Objective::kStep;
  PIPELOOM_RETURN_IF_ERROR(
      ReadLimits(flags, flags.Has("--layers") ? layers.costs : costs, options));
  options.interrupt = &interrupted;
  options.on_progress = [&](const TuneProgress& progress) {
    line.Show(progress, flags.objective);
  };
  std::signal(SIGINT, OnInterrupt);
  const absl::StatusOr<TuneResult> result =
      start                   ? TuneFrom(*start, costs, options)
      : flags.Has("--layers") ? TuneLayers(flags.size, layers, options)
                              : Tune(flags.size, costs, options);
  line.Clear();
  if (absl::IsResourceExhausted(result.status())) {
    ReportError(result.status());
    return Exit::kNegative;
  }
  if (absl::IsFailedPrecondition(result.status()))
    return Refuse(flags.start, result.status());
  PIPELOOM_RETURN_IF_ERROR(result.status());
  PIPELOOM_RETURN_IF_ERROR(WriteResult(
      flags, format, start && HasMessages(*start), beside, *result));
  return Exit::kSuccess;
}

}  // namespace

Command AddTune(CLI::App& parent) {
  const auto flags = std::make_shared<TuneFlags>();
  CLI::App& app = *parent.add_subcommand(
      "tune", "Search for the fastest schedule within a memory limit");
  flags->app = &app;
  const auto add = [&](const char* name, auto& value, const char* type,
                       const char* help) {
    return app.add_option(name, value, help)
        ->type_name(type)
        ->check(RefuseOddNumber);
  };
  add("--ranks", flags->size.ranks, "P", "The pipeline's ranks");
  add("--microbatches", flags->size.microbatches, "M",
      "Microbatches in a step");
  add("--stages-per-rank", flags->size.stages_per_rank, "V",
      "The default is 1, or with --layers the best of 1 to 4");
  flags->costs.AddTo(app);
  app.add_option("--layers", flags->layers,
                 "Costs per layer: also choose the stages and which recompute")
      ->type_name("FILE")
      ->excludes("--costs");
  app.add_option(
         "--start", flags->start,
         "Improve this schedule, on its placement and within its memory")
      ->type_name("SCHEDULE")
      ->check(RefuseEmpty)
      ->excludes("--layers");
  TuneOptions& options = flags->options;
  add("--max-memory", flags->max_memory, "X",
      "The most that a rank may hold, such as 80GB, or in the costs' own unit");
  app.add_flag("--offload", options.offload,
               "Also consider moving activations to the host, to fit");
  add("--max-host-memory", flags->max_host_memory, "X",
      "The most that a rank may offload at once")
      ->needs("--offload");
  app.add_option("--objective", flags->objective, "The default is step")
      ->check(CLI::IsMember({"step", "span"}));
  add("--seconds", options.seconds, "S",
      "Search this long; 10 unless --iterations is given");
  add("--iterations", options.iterations, "N",
      "Search this many passes; the same seed then gives the same file");
  add("--seed", options.seed, "N", "The default is 0");
  add("--threads", options.threads, "N", "The default is one for each core");
  flags->output.AddFormatTo(
      app, {"text", "csv", "json", "proto", "dot", "svg", "html", "perfetto"});
  flags->output.AddFileTo(app);
  app.add_option("--report", flags->report,
                 "Write the figures and the lower bound here, as JSON")
      ->type_name("FILE");
  return {&app, [flags] { return RunTune(*flags); }};
}

}  // namespace pipeloom::cli
