// Writes the predicted figures of several schedules, side by side.

#ifndef PIPELOOM_VIZ_PRINT_FIGURES_H_
#define PIPELOOM_VIZ_PRINT_FIGURES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/schedule.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/viz/options.h"

namespace pipeloom {

// Simulates `schedule`. Returns InvalidArgument if `costs` do not fit it, and
// FailedPrecondition if its compute cannot run.
absl::StatusOr<Figures> PredictFigures(const Schedule& schedule,
                                       const Costs& costs = {});

// Schedules that are shown side by side run one model. Returns the number of
// stages that `costs` describe in it: the length of their lists, or else the
// fewest that a schedule has. Lists that fit no schedule give 0.
int StagesOfModel(const Costs& costs, const std::vector<int>& stage_counts);

// PredictFigures() for such a model, with its costs spread over the schedule's
// stages.
absl::StatusOr<Figures> PredictFigures(const Schedule& schedule,
                                       const Costs& costs, int model_stages);

struct SourceFigures {
  // Where the schedule came from.
  std::string source;
  absl::StatusOr<Figures> figures;
  // Zero if it could not be loaded.
  int ranks = 0;
  int stages = 0;
  int microbatches = 0;
  bool trains = true;
};

// Writes a table as text or CSV, {"results": [...]} as JSON, or step against
// memory as SVG. In CSV and JSON a source without figures has an "error".
// Returns InvalidArgument for another format.
absl::StatusOr<std::string> PrintFigures(
    const std::vector<SourceFigures>& results,
    OutputFormat format = OutputFormat::kText);

// A table of what each rank holds at its peak.
std::string PrintMemoryParts(const Figures& figures);
// A line, or nothing for a schedule that does not offload.
std::string DescribeHostMemory(const Figures& figures);

}  // namespace pipeloom

#endif  // PIPELOOM_VIZ_PRINT_FIGURES_H_
