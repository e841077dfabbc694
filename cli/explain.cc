#include "pipeloom/viz/explain.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cli/commands.h"
#include "cli/common.h"
#include "cli/model.h"
#include "pipeloom/ir/files.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::cli {
namespace {

struct ExplainFlags {
  std::vector<std::string> sources;
  RanksFlag ranks;
  Settings model;
  Output output;
};

absl::StatusOr<Exit> ExplainAll(const ExplainFlags& flags) {
  const Output& output = flags.output;
  std::vector<std::string> inputs = FilesOf(flags.model);
  inputs.insert(inputs.end(), flags.sources.begin(), flags.sources.end());
  PIPELOOM_RETURN_IF_ERROR(output.Check(inputs));
  PIPELOOM_ASSIGN_OR_RETURN(const std::string format, output.Format());
  ExplainOptions options;
  PIPELOOM_ASSIGN_OR_RETURN(const Model model, Model::Load(flags.model));
  PIPELOOM_ASSIGN_OR_RETURN(options.ranks, flags.ranks.Parse());
  std::vector<Explanation> explanations;
  std::string text;
  for (const std::string& source : flags.sources) {
    absl::StatusOr<Schedule> schedule = LoadScheduleOrPlan(source);
    if (absl::IsFailedPrecondition(schedule.status()))
      return Refuse(source, schedule.status());
    PIPELOOM_RETURN_IF_ERROR(schedule.status());
    schedule->name = DisplayName(source);
    PIPELOOM_ASSIGN_OR_RETURN(options.costs, model.CostsOf(*schedule, source));
    absl::StatusOr<Explanation> explanation =
        Explain(*std::move(schedule), options);
    if (!explanation.ok()) return Refuse(source, explanation.status());
    // Explain() has checked the compute.
    if (!IsAllCompute(explanation->schedule))
      WarnIfInvalid(source, explanation->schedule);
    if (format == "json") {
      explanations.push_back(*std::move(explanation));
    } else {
      text += (text.empty() ? "" : "\n") +
              ExplanationAsText(*explanation, {output.width(), output.color()});
    }
  }
  PIPELOOM_RETURN_IF_ERROR(
      output.Write(format == "json" ? ExplanationsAsJson(explanations) : text));
  return Exit::kSuccess;
}

}  // namespace

Command AddExplain(CLI::App& parent) {
  const auto flags = std::make_shared<ExplainFlags>();
  CLI::App& app = *parent.add_subcommand(
      "explain",
      "Say what bounds the step, where ranks idle and where memory peaks");
  app.add_option("SCHEDULE", flags->sources, kScheduleHelp)->required();
  AddModelFlags(app, flags->model);
  flags->ranks.AddTo(app);
  flags->output.AddFormatTo(app, {"text", "json"});
  flags->output.AddFileTo(app);
  return {&app, [flags] { return ExplainAll(*flags); }};
}

}  // namespace pipeloom::cli
