#include "pipeloom/viz/print.h"

#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/model.h"
#include "cli/split_files.h"
#include "ir/src/formats/parse_file.h"
#include "pipeloom/ir/schedule_io.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/trace.h"
#include "pipeloom/lowering/repair.h"
#include "pipeloom/lowering/validate_plan.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/viz/print_plan.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

struct PrintFlags {
  std::string source;
  bool comms = false;
  bool no_comms = false;
  bool reorder = false;
  bool repair = false;
  std::string queues = "rank";
  std::string runtime = "pipeloom";
  RanksFlag ranks;
  std::optional<std::string> microbatches, time;
  std::optional<int> follow;
  std::vector<std::string> traces;
  Settings model;
  Output output;
};

absl::StatusOr<Trace> ReadTraces(const std::vector<std::string>& paths) {
  std::vector<Trace> traces;
  for (const std::string& path : paths) {
    PIPELOOM_ASSIGN_OR_RETURN(traces.emplace_back(),
                              ParseFile(path, ParseTrace));
  }
  return MergeTraces(std::move(traces));
}

absl::StatusOr<PrintOptions> ToPrintOptions(const PrintFlags& flags) {
  const Output& output = flags.output;
  PrintOptions options{
      .comms = flags.comms,
      .reorder = flags.reorder,
      .text = {output.width(), output.color(), output.height()},
      .costs_are_given = !flags.model.empty(),
      .runtime =
          flags.runtime == "pytorch" ? Runtime::kPyTorch : Runtime::kPipeloom,
      .follow = flags.follow};
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(options.format, ParseOutputFormat(format));
  PIPELOOM_ASSIGN_OR_RETURN(options.queues, ParseQueues(flags.queues));
  PIPELOOM_ASSIGN_OR_RETURN(options.ranks, flags.ranks.Parse());
  if (flags.microbatches) {
    const absl::StatusOr<Selection> selection =
        ParseSelection(*flags.microbatches);
    if (!selection.ok()) return WithPlace("--microbatches", selection.status());
    options.microbatches = *selection;
  }
  if (flags.time) {
    const absl::StatusOr<Interval> time = ParseInterval(*flags.time);
    if (!time.ok()) return WithPlace("--time", time.status());
    options.time = *time;
  }
  if (!flags.traces.empty()) {
    PIPELOOM_ASSIGN_OR_RETURN(options.measured, ReadTraces(flags.traces));
  }
  return options;
}

// Otherwise what is printed is the Plan's schedule.
bool PrintsSteps(const PrintFlags& flags, OutputFormat format) {
  const bool needs_schedule = flags.no_comms || flags.reorder || flags.repair ||
                              flags.microbatches || flags.time ||
                              flags.follow || flags.runtime == "pytorch" ||
                              !flags.traces.empty();
  return !needs_schedule &&
         (format == OutputFormat::kText || format == OutputFormat::kJson ||
          format == OutputFormat::kProto || format == OutputFormat::kDot);
}

void ListMoves(const std::string& subject, const std::vector<Move>& moves) {
  std::string text;
  for (const Move& move : moves) text += ToString(move) + "\n";
  std::cerr << text << subject << " is valid "
            << (moves.empty() ? "as it is"
                              : "after " + Count(moves.size(), "move", "moves"))
            << "\n";
}

absl::StatusOr<Exit> PrintOne(const PrintFlags& flags, PrintOptions options,
                              const Model& model, Schedule schedule,
                              bool in_place) {
  PIPELOOM_ASSIGN_OR_RETURN(options.costs,
                            model.CostsOf(schedule, flags.source));
  if (flags.no_comms || (flags.repair && flags.reorder))
    schedule = WithoutMessages(std::move(schedule));
  std::optional<Repaired> repaired;
  if (flags.repair) {
    absl::StatusOr<Repaired> result =
        Repair(schedule, options.costs, options.queues);
    if (!result.ok()) return Refuse(flags.source, result.status());
    repaired = *std::move(result);
    schedule = std::move(repaired->schedule);
  }
  const absl::StatusOr<std::string> bytes = PrintSchedule(schedule, options);
  if (!bytes.ok()) return Refuse(flags.source, bytes.status());
  std::string kept;
  if (in_place) {
    PIPELOOM_ASSIGN_OR_RETURN(kept, KeepRemarks(flags.output.path(), *bytes));
    if (options.runtime == Runtime::kPyTorch && kept != *bytes) {
      return absl::InvalidArgumentError(
          "cannot write " + flags.output.path() +
          ": PyTorch cannot read the comments, titles or labels in it; write "
          "another file");
    }
  }
  PIPELOOM_RETURN_IF_ERROR(flags.output.Write(in_place ? kept : *bytes));
  if (repaired) {
    ListMoves((flags.no_comms || flags.reorder ? "the compute of " : "") +
                  DisplayName(flags.source),
              repaired->moves);
  }
  // The text timeline names the faults itself.
  if (options.format != OutputFormat::kText) {
    WarnIfInvalid(flags.source,
                  flags.reorder ? WithoutMessages(schedule) : schedule,
                  options.queues);
  }
  return Exit::kSuccess;
}

absl::StatusOr<Exit> Print(const PrintFlags& flags) {
  const std::string output = flags.output.path();
  const bool in_place =
      IsScheduleFile(flags.source) && Replaces(output, flags.source);
  std::vector<std::string> inputs = FilesOf(flags.model);
  inputs.insert(inputs.end(), flags.traces.begin(), flags.traces.end());
  inputs.push_back(in_place ? "" : flags.source);
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  PIPELOOM_ASSIGN_OR_RETURN(const PrintOptions options, ToPrintOptions(flags));
  PIPELOOM_ASSIGN_OR_RETURN(const Model model, Model::Load(flags.model));
  const auto stem = [](const std::string& path) {
    return std::filesystem::path(path).replace_extension().lexically_normal();
  };
  if (ScheduleFormatOfPath(output) && !in_place &&
      stem(output) != stem(flags.source))
    PIPELOOM_RETURN_IF_ERROR(FindSplitFiles(output, /*has_split=*/false,
                                            flags.model.contains("costs")
                                                ? flags.model.at("costs")
                                                : "")
                                 .status());
  PIPELOOM_ASSIGN_OR_RETURN(Input input, LoadInput(flags.source));
  const Plan* plan = std::get_if<Plan>(&input);
  if (plan == nullptr)
    return PrintOne(flags, options, model, std::get<Schedule>(std::move(input)),
                    in_place);
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check({flags.source}));
  size_t steps = 0;
  for (int rank = 0; rank < plan->num_ranks(); ++rank)
    steps += options.ranks.Contains(rank) ? plan->ranks[rank].steps.size() : 0;
  const bool overflows = options.format == OutputFormat::kText &&
                         options.text.height > 0 && steps > options.text.height;
  if (overflows && PrintsSteps(flags, options.format))
    std::cerr << "The Plan's " << steps
              << " steps do not fit; | less shows them.\n";
  if (overflows || !PrintsSteps(flags, options.format)) {
    absl::StatusOr<Schedule> schedule = ScheduleOf(*plan);
    if (!schedule.ok()) return Refuse(flags.source, schedule.status());
    return PrintOne(flags, options, model, *std::move(schedule),
                    /*in_place=*/false);
  }
  const absl::Status written = WriteFiles(
      {{output, [&](const ByteSink& sink) {
          return PrintPlan(
              *plan, {options.format, options.ranks, options.text.color}, sink);
        }}});
  if (absl::IsFailedPrecondition(written)) return Refuse(flags.source, written);
  PIPELOOM_RETURN_IF_ERROR(written);
  return Exit::kSuccess;
}

}  // namespace

Command AddPrint(CLI::App& parent) {
  const auto flags = std::make_shared<PrintFlags>();
  CLI::App& app = *parent.add_subcommand(
      "print", "Draw, convert or repair a schedule, or show a Plan");
  app.add_option("SCHEDULE", flags->source, kScheduleHelp)->required();
  app.add_flag("--comms", flags->comms,
               "Place and show the messages of a schedule that has none");
  app.add_flag("--reorder", flags->reorder,
               "Keep the order of the compute, and place all messages anew");
  app.add_flag("--no-comms", flags->no_comms, "Leave a schedule's messages out")
      ->excludes("--comms", "--reorder");
  app.add_flag("--repair", flags->repair,
               "Mend the order by as few moves as it can, and list them");
  app.add_option(
         "--runtime", flags->runtime,
         "With pytorch, add the messages and sharding actions that it needs")
      ->type_name("RUNTIME")
      ->check(CLI::IsMember({"pipeloom", "pytorch"}));
  flags->output.AddFormatTo(
      app, {"text", "csv", "json", "proto", "dot", "svg", "html", "perfetto"});
  AddModelFlags(app, flags->model);
  flags->output.AddFileTo(app);
  flags->ranks.AddTo(app);
  app.add_option("--microbatches", flags->microbatches,
                 "Draw only these, such as 8-15")
      ->type_name("LIST");
  app.add_option("--time", flags->time, "Draw only this time, such as 10-25")
      ->type_name("A-B");
  app.add_option("--follow", flags->follow,
                 "List this microbatch's way through the stages")
      ->type_name("N")
      ->check(RefuseOddNumber)
      ->excludes("--microbatches", "--time");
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
