#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/common.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/viz/print_figures.h"

namespace pipeloom::cli {
namespace {

struct SimulateFlags {
  std::vector<std::string> sources;
  CostsFlag costs;
  Output output;
};

// One source that fails hides no other; the worst decides the exit status.
absl::StatusOr<Exit> SimulateAll(const SimulateFlags& flags) {
  PIPELOOM_ASSIGN_OR_RETURN(const std::string name, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(const OutputFormat format, ParseOutputFormat(name));
  PIPELOOM_ASSIGN_OR_RETURN(const Costs costs, flags.costs.Load());
  Exit status = Exit::kSuccess;
  std::vector<SourceFigures> results;
  std::vector<absl::StatusOr<Schedule>> schedules;
  std::vector<int> stage_counts;
  for (const std::string& source : flags.sources) {
    if (schedules.emplace_back(LoadAndWarn(source)).ok())
      stage_counts.push_back(schedules.back()->num_stages());
  }
  const int model_stages = StagesOfModel(costs, stage_counts);
  for (const std::string& source : flags.sources) {
    const absl::StatusOr<Schedule>& schedule = schedules[results.size()];
    if (!schedule.ok()) {
      ReportError(schedule.status());
      status = Exit::kBadInput;
      results.push_back({source, schedule.status()});
      continue;
    }
    results.push_back({source, PredictFigures(*schedule, costs, model_stages)});
    if (results.back().figures.ok()) {
      WarnIfInvalid(source, Verify(*schedule));
    } else {
      status =
          std::max(status, Refuse(source, results.back().figures.status()));
    }
  }
  PIPELOOM_ASSIGN_OR_RETURN(const std::string table,
                            PrintFigures(results, format));
  PIPELOOM_RETURN_IF_ERROR(flags.output.Write(table));
  return status;
}

}  // namespace

Command AddSimulate(CLI::App& parent) {
  const auto flags = std::make_shared<SimulateFlags>();
  CLI::App& app = *parent.add_subcommand(
      "simulate", "Predict the step time, bubble and peak memory of schedules");
  app.add_option("SCHEDULE", flags->sources, kScheduleHelp)->required();
  flags->costs.AddTo(app);
  flags->output.AddFormatTo(app, {"text", "json"});
  return {&app, [flags] { return SimulateAll(*flags); }};
}

}  // namespace pipeloom::cli
