#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/common.h"
#include "cli/model.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "pipeloom/viz/print_figures.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom::cli {
namespace {

struct SimulateFlags {
  std::vector<std::string> sources;
  bool sort = false;
  Settings model;
  Output output;
};

struct Entry {
  std::string source;
  // Not kept for one of a range, since there may be thousands.
  std::optional<absl::StatusOr<Schedule>> schedule;
};

// Adds the sizes of a range that their schedules take. It is an error if there
// is none.
absl::Status AddRange(const std::string& given,
                      const std::vector<std::string>& sources,
                      std::vector<Entry>& entries,
                      std::vector<int>& stage_counts) {
  absl::Status refusal;
  size_t refused = 0;
  for (const std::string& source : sources) {
    const absl::StatusOr<Schedule> schedule = LoadSchedule(source);
    if (!schedule.ok()) {
      refusal.Update(schedule.status());
      ++refused;
      continue;
    }
    entries.push_back({source});
    stage_counts.push_back(schedule->num_stages());
  }
  if (refused == sources.size()) return WithPlace(Printable(given), refusal);
  if (refused > 0 && !absl::StartsWithIgnoreCase(given, "all:")) {
    Warn(absl::StrCat(Printable(given), ": ",
                      Count(refused, "size is", "sizes are"),
                      " left out: ", refusal.message()));
  }
  return absl::OkStatus();
}

// One source that fails hides no other; the worst decides the exit status.
absl::StatusOr<Exit> SimulateAll(const SimulateFlags& flags) {
  std::vector<std::string> inputs = FilesOf(flags.model);
  inputs.insert(inputs.end(), flags.sources.begin(), flags.sources.end());
  PIPELOOM_RETURN_IF_ERROR(flags.output.Check(inputs));
  PIPELOOM_ASSIGN_OR_RETURN(const std::string name, flags.output.Format());
  PIPELOOM_ASSIGN_OR_RETURN(const OutputFormat format, ParseOutputFormat(name));
  PIPELOOM_ASSIGN_OR_RETURN(const Model model, Model::Load(flags.model));
  std::vector<Entry> entries;
  std::vector<int> stage_counts;
  bool sorts = flags.sort;
  for (const std::string& given : flags.sources) {
    PIPELOOM_ASSIGN_OR_RETURN(const std::vector<std::string> sources,
                              ExpandSource(given));
    if (sources == std::vector{given}) {
      absl::StatusOr<Schedule> schedule = LoadScheduleOrPlan(given);
      if (schedule.ok()) stage_counts.push_back(schedule->num_stages());
      entries.push_back({given, std::move(schedule)});
      continue;
    }
    sorts = true;
    const absl::Status added = AddRange(given, sources, entries, stage_counts);
    if (!added.ok()) entries.push_back({given, added});
  }
  const int model_stages =
      model.layered ? 0 : StagesOfModel(model.costs, stage_counts);
  Exit status = Exit::kSuccess;
  std::vector<SourceFigures> results;
  absl::Status misfit;
  for (auto& [source, kept] : entries) {
    const absl::StatusOr<Schedule> schedule =
        kept ? std::move(*kept) : LoadSchedule(source);
    if (!schedule.ok()) {
      ReportError(schedule.status());
      status = Exit::kBadInput;
      results.push_back({source, schedule.status()});
      continue;
    }
    const absl::StatusOr<Costs> costs = model.CostsOf(*schedule, source);
    // A range or `all` stands for those of its schedules that the split fits.
    if (!costs.ok() && !kept) {
      misfit.Update(WithPlace(source, costs.status()));
      continue;
    }
    results.push_back({source,
                       costs.ok()
                           ? PredictFigures(*schedule, *costs, model_stages)
                           : costs.status(),
                       schedule->num_ranks(), schedule->num_stages(),
                       schedule->num_microbatches, HasBackward(*schedule)});
    if (!results.back().figures.ok()) {
      status =
          std::max(status, Refuse(source, results.back().figures.status()));
    } else if (!IsAllCompute(*schedule)) {
      WarnIfInvalid(source, *schedule);
    }
  }
  if (results.empty()) return misfit;
  if (sorts) {
    std::ranges::stable_sort(results, {}, [](const SourceFigures& result) {
      const Figures figures = result.figures.value_or(Figures());
      return std::tuple(!result.figures.ok(), figures.step,
                        figures.most_memory());
    });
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
  AddModelFlags(app, flags->model);
  app.add_flag("--sort", flags->sort, "Sort by step, as a range or all does");
  flags->output.AddFormatTo(app, {"text", "json", "csv", "svg"});
  flags->output.AddFileTo(app);
  app.footer(
      "A size may be a range, and the name all, as in all:p=8,m=16..64.");
  return {&app, [flags] { return SimulateAll(*flags); }};
}

}  // namespace pipeloom::cli
