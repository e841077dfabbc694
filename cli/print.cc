#include "pipeloom/viz/print.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "ir/src/formats/parse_file.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/trace.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/schedules/generate.h"
#include "support/strings.h"

namespace pipeloom::cli {
namespace {

struct PrintFlags {
  std::string source;
  bool comms = false;
  bool reorder = false;
  std::string queues = "rank";
  std::string runtime = "pipeloom";
  std::string ranks = "0-";
  std::string microbatches = "0-";
  std::vector<std::string> traces;
  CostsFlag costs;
  Output output;
};

absl::StatusOr<Selection> Select(const char* flag, const std::string& text) {
  if (text == "0-") return Selection{};
  absl::StatusOr<Selection> selection = ParseSelection(text);
  if (!selection.ok()) return WithPlace(flag, selection.status());
  return selection;
}

absl::StatusOr<Trace> ReadTraces(const std::vector<std::string>& paths) {
  std::vector<Trace> traces;
  for (const std::string& path : paths) {
    PIPELOOM_ASSIGN_OR_RETURN(traces.emplace_back(),
                              ParseFile(path, ParseTrace));
  }
  return MergeTraces(std::move(traces));
}

absl::StatusOr<std::string> InPlace(const std::string& path, std::string bytes,
                                    Runtime runtime) {
  PIPELOOM_ASSIGN_OR_RETURN(std::string old, ReadFile(path));
  absl::StatusOr<std::string> kept = RewriteSchedule(std::move(old), bytes);
  if (kept.ok() && runtime == Runtime::kPyTorch && *kept != bytes) {
    kept = absl::InvalidArgumentError(
        "PyTorch cannot read the comments, titles or labels in it; write "
        "another file");
  }
  if (!kept.ok()) return WithPlace("cannot write " + path, kept.status());
  return kept;
}

absl::StatusOr<Exit> Print(const PrintFlags& flags) {
  PrintOptions options{.comms = flags.comms,
                       .reorder = flags.reorder,
                       .text = {flags.output.width(), flags.output.color()},
                       .costs_are_given = !flags.costs.path().empty(),
                       .runtime = flags.runtime == "pytorch"
                                      ? Runtime::kPyTorch
                                      : Runtime::kPipeloom};
  const std::string output = flags.output.path();
  const bool in_place =
      IsScheduleFile(flags.source) && Replaces(output, flags.source);
  std::vector<std::string> inputs = flags.traces;
  inputs.insert(inputs.end(),
                {flags.costs.path(), in_place ? "" : flags.source});
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(options.format, ParseOutputFormat(format));
  PIPELOOM_ASSIGN_OR_RETURN(options.queues, ParseQueues(flags.queues));
  PIPELOOM_ASSIGN_OR_RETURN(options.ranks, Select("--ranks", flags.ranks));
  PIPELOOM_ASSIGN_OR_RETURN(options.microbatches,
                            Select("--microbatches", flags.microbatches));
  PIPELOOM_ASSIGN_OR_RETURN(options.costs, flags.costs.Load());
  if (!flags.traces.empty()) {
    PIPELOOM_ASSIGN_OR_RETURN(options.measured, ReadTraces(flags.traces));
  }
  PIPELOOM_ASSIGN_OR_RETURN(const Schedule schedule, LoadAndWarn(flags.source));
  absl::StatusOr<std::string> result = PrintSchedule(schedule, options);
  if (!result.ok()) return Refuse(flags.source, result.status());
  if (in_place) result = InPlace(output, *std::move(result), options.runtime);
  PIPELOOM_RETURN_IF_ERROR(result.status());
  PIPELOOM_RETURN_IF_ERROR(flags.output.Write(*result));
  // The text timeline names the faults itself.
  if (options.format != OutputFormat::kText) {
    WarnIfInvalid(flags.source,
                  Verify(flags.reorder ? WithoutMessages(schedule) : schedule,
                         options.queues));
  }
  return Exit::kSuccess;
}

}  // namespace

Command AddPrint(CLI::App& parent) {
  const auto flags = std::make_shared<PrintFlags>();
  CLI::App& app =
      *parent.add_subcommand("print", "Draw a schedule, or convert it");
  app.add_option("SCHEDULE", flags->source, kScheduleHelp)->required();
  app.add_flag("--comms", flags->comms,
               "Place and show the messages of a schedule that has none");
  app.add_flag("--reorder", flags->reorder,
               "Keep the order of the compute, and place all messages anew");
  app.add_option(
         "--runtime", flags->runtime,
         "With pytorch, add the messages and sharding actions that it needs")
      ->type_name("RUNTIME")
      ->check(CLI::IsMember({"pipeloom", "pytorch"}));
  flags->output.AddFormatTo(
      app, {"text", "csv", "json", "proto", "dot", "svg", "html", "perfetto"});
  flags->costs.AddTo(app);
  flags->output.AddFileTo(app);
  app.add_option("--ranks", flags->ranks, "Draw only these, such as 0,4-7")
      ->type_name("LIST");
  app.add_option("--microbatches", flags->microbatches,
                 "Draw only these, such as 8-15")
      ->type_name("LIST");
  app.add_option("--queues", flags->queues,
                 "Mark faults under this model; the default is rank")
      ->type_name("MODEL")
      ->check(CLI::IsMember({"rank", "pair", "direction", "none"}));
  app.add_option(
         "--trace", flags->traces,
         "For html: lay the traces of a real run against the prediction")
      ->type_name("FILE");
  return {&app, [flags] { return Print(*flags); }};
}

}  // namespace pipeloom::cli
