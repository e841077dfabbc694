#include "pipeloom/schedules/tune.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/tune_report.h"
#include "pipeloom/ir/costs_io.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/layers_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/viz/print.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

namespace fs = std::filesystem;

struct TuneFlags {
  const CLI::App* app = nullptr;
  ScheduleSize size;
  TuneOptions options;
  std::string objective = "step";
  std::string layers;
  std::string report;
  CostsFlag costs;
  Output output;

  bool Has(const char* flag) const { return app->count(flag) > 0; }
  std::string Value(const char* flag) const {
    return Has(flag) ? app->get_option(flag)->as<std::string>() : "";
  }
  // The file beside -o's that has this ending in place of its own.
  std::string Beside(const char* ending) const {
    return fs::path(Value("--output")).replace_extension(ending).string();
  }
};

constexpr char kRangesEnding[] = ".ranges.json";
constexpr char kCostsEnding[] = ".stage-costs.json";

std::atomic<bool> interrupted = false;

// The first Ctrl-C ends the search, and a second ends the program.
void OnInterrupt(int signal) {
  interrupted = true;
  std::signal(signal, SIG_DFL);
}

// Finds before the search what would otherwise lose its result, or an input.
absl::Status CheckOutputs(const TuneFlags& flags) {
  std::vector<std::string> outputs;
  if (flags.output.to_file()) {
    outputs.push_back(flags.Value("--output"));
    if (flags.Has("--layers")) {
      outputs.push_back(flags.Beside(kRangesEnding));
      outputs.push_back(flags.Beside(kCostsEnding));
    }
  }
  if (flags.Has("--report")) outputs.push_back(flags.report);
  std::vector<std::string> taken = {flags.layers, flags.Value("--costs")};
  for (const std::string& path : outputs) {
    const auto refuse = [&](const char* cause) {
      return absl::InvalidArgumentError(
          absl::StrCat("cannot write ", Quoted(path), ": ", cause));
    };
    std::error_code error;
    const auto resolve = [&](const std::string& name) {
      return fs::weakly_canonical(fs::absolute(name, error), error);
    };
    if (path.empty() || path == "-" || fs::is_directory(path, error)) {
      return refuse("it does not name a file");
    }
    if (fs::is_other(path, error)) continue;  // a device or a pipe
    const fs::path file = resolve(path);
    if (access(file.parent_path().c_str(), W_OK) != 0) {
      return refuse(std::strerror(errno));
    }
    for (const std::string& other : taken) {
      if (other.empty() || resolve(other) != file) continue;
      return refuse("this command uses that file for something else");
    }
    taken.push_back(path);
  }
  return absl::OkStatus();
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

absl::Status WriteResult(const TuneFlags& flags, OutputFormat format,
                         const TuneResult& result) {
  const Output& output = flags.output;
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::string schedule,
      PrintSchedule(result.schedule,
                    {.format = format,
                     .costs = result.costs,
                     .text = {output.width(), output.color()}}));
  PIPELOOM_RETURN_IF_ERROR(output.Write(schedule));
  std::string report = TuneReportAsText(result);
  if (flags.Has("--layers") && output.to_file()) {
    const std::string ranges = flags.Beside(kRangesEnding);
    const std::string costs = flags.Beside(kCostsEnding);
    PIPELOOM_RETURN_IF_ERROR(
        WriteFile(ranges, SerializeLayerSplit(result.split)));
    PIPELOOM_RETURN_IF_ERROR(WriteFile(costs, SerializeCosts(result.costs)));
    absl::StrAppend(&report, "The layer ranges are in ", Printable(ranges),
                    ", and the stages' costs in ", Printable(costs), ".\n");
  }
  if (flags.Has("--report")) {
    PIPELOOM_RETURN_IF_ERROR(WriteFile(flags.report, TuneReportAsJson(result)));
  }
  if (output.to_file()) return Output().Write(report);
  if (format == OutputFormat::kText) return output.Write("\n" + report);
  // Standard output holds the schedule alone, for the next program to read.
  std::cerr << report;
  return absl::OkStatus();
}

absl::StatusOr<Exit> RunTune(const TuneFlags& flags) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string name, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(const OutputFormat format, ParseOutputFormat(name));
  if (flags.Has("--stages-per-rank"))
    PIPELOOM_RETURN_IF_ERROR(CheckSize(flags.size));
  PIPELOOM_RETURN_IF_ERROR(CheckOutputs(flags));
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, flags.costs.Load());
  LayerCosts layers;
  if (flags.Has("--layers")) {
    PIPELOOM_ASSIGN_OR_RETURN(layers, ReadLayerCosts(flags.layers));
  }

  ProgressLine line;
  TuneOptions options = flags.options;
  options.objective =
      flags.objective == "span" ? Objective::kSpan : Objective::kStep;
  options.interrupt = &interrupted;
  options.on_progress = [&](const TuneProgress& progress) {
    line.Show(progress, flags.objective);
  };
  std::signal(SIGINT, OnInterrupt);
  const absl::StatusOr<TuneResult> result =
      flags.Has("--layers") ? TuneLayers(flags.size, layers, options)
                            : Tune(flags.size, costs, options);
  line.Clear();
  if (absl::IsResourceExhausted(result.status())) {
    ReportError(result.status());
    return Exit::kNegative;
  }
  PIPELOOM_RETURN_IF_ERROR(result.status());
  PIPELOOM_RETURN_IF_ERROR(WriteResult(flags, format, *result));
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
  add("--ranks", flags->size.ranks, "P", "The pipeline's ranks")->required();
  add("--microbatches", flags->size.microbatches, "M", "Microbatches in a step")
      ->required();
  add("--stages-per-rank", flags->size.stages_per_rank, "V",
      "The default is 1, or with --layers the best of 1 to 4");
  flags->costs.AddTo(app);
  app.add_option("--layers", flags->layers,
                 "Costs per layer: also choose the stages and which recompute")
      ->type_name("FILE")
      ->excludes("--costs");
  TuneOptions& options = flags->options;
  add("--max-memory", options.max_memory, "X",
      "The most that a rank may hold, in the costs' unit");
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
