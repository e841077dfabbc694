#include "pipeloom/lowering/lower.h"

#include <memory>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/common.h"
#include "cli/model.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/viz/print_plan.h"

namespace pipeloom::cli {
namespace {

struct LowerFlags {
  std::string source;
  RanksFlag ranks;
  std::string streams = "one";
  Settings model;
  Output output;
};

absl::StatusOr<Exit> PrintLowered(const LowerFlags& flags) {
  std::vector<std::string> inputs = FilesOf(flags.model);
  inputs.push_back(flags.source);
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  PrintPlanOptions options{.color = flags.output.color()};
  PIPELOOM_ASSIGN_OR_RETURN(options.ranks, flags.ranks.Parse());
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(options.format, ParseOutputFormat(format));
  PIPELOOM_ASSIGN_OR_RETURN(const Model model, Model::Load(flags.model));
  PIPELOOM_ASSIGN_OR_RETURN(const Schedule schedule, LoadAndWarn(flags.source));
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs,
                            model.CostsOf(schedule, flags.source));
  // With the costs known to fit, any refusal is about the schedule.
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, schedule.num_stages()));
  PIPELOOM_ASSIGN_OR_RETURN(const StreamMode streams,
                            ParseStreamMode(flags.streams));
  const absl::StatusOr<Plan> plan =
      Lower(schedule, {.costs = costs, .streams = streams});
  if (!plan.ok()) {
    return Refuse(flags.source,
                  absl::FailedPreconditionError(plan.status().message()));
  }
  PIPELOOM_RETURN_IF_ERROR(
      WriteFiles({{flags.output.path(), [&](const ByteSink& sink) {
                     return PrintPlan(*plan, options, sink);
                   }}}));
  return Exit::kSuccess;
}

}  // namespace

Command AddLower(CLI::App& parent) {
  const auto flags = std::make_shared<LowerFlags>();
  CLI::App& app = *parent.add_subcommand(
      "lower", "Show each rank's NCCL calls, streams and events");
  app.add_option("SCHEDULE", flags->source, kScheduleHelp)->required();
  flags->ranks.AddTo(app);
  app.add_option("--streams", flags->streams,
                 "One queue for a rank's messages, or one for each link")
      ->check(CLI::IsMember({"one", "link"}))
      ->capture_default_str();
  AddModelFlags(app, flags->model);
  flags->output.AddFormatTo(app, {"text", "json", "proto", "dot"});
  flags->output.AddFileTo(app);
  return {&app, [flags] { return PrintLowered(*flags); }};
}

}  // namespace pipeloom::cli
