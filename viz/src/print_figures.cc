#include "pipeloom/viz/print_figures.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/strings.h"
#include "viz/src/figures_json.h"

namespace pipeloom {
namespace {

// Past this many ranks, the table leaves the list of their peaks to the JSON.
constexpr int kListedRanks = 16;

std::string ToJson(const std::vector<SourceFigures>& results) {
  nlohmann::json list = nlohmann::json::array();
  for (const auto& [source, figures] : results) {
    list.push_back(
        figures.ok() ? viz::FiguresToJson(*figures)
                     : nlohmann::json{
                           {"error", std::string(figures.status().message())}});
    list.back()["source"] = source;
  }
  return DumpJson({{"results", list}});
}

std::string ToTable(const std::vector<SourceFigures>& results) {
  std::vector<std::vector<std::string>> rows = {
      {"schedule", "step", "span", "bubble", "peak memory", "by rank"}};
  for (const auto& [source, figures] : results) {
    if (!figures.ok()) {
      rows.push_back({Printable(source), "-", "-", "-", "-", "-"});
      continue;
    }
    std::vector<std::string> peaks;
    double most = 0;
    for (const double peak : figures->peak_memory) {
      most = std::max(most, peak);
      if (peaks.size() <= kListedRanks)
        peaks.push_back(peaks.size() < kListedRanks ? viz::Number(peak)
                                                    : "...");
    }
    rows.push_back({Printable(source), viz::Number(figures->step),
                    viz::Number(figures->span), viz::Percent(figures->bubble),
                    viz::Number(most), absl::StrJoin(peaks, " ")});
  }
  std::string text = Table(rows, "lrrrrl");
  for (const auto& [source, figures] : results) {
    if (figures.ok() && figures->stage_share != 1)
      absl::StrAppend(&text, viz::DescribeShare(Printable(source), *figures),
                      "\n");
  }
  return text;
}

}  // namespace

absl::StatusOr<Figures> PredictFigures(const Schedule& schedule,
                                       const Costs& costs) {
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, schedule.num_stages()));
  absl::StatusOr<Timeline> timeline = Simulate(schedule, costs);
  if (!timeline.ok())
    return absl::FailedPreconditionError(timeline.status().message());
  return Figures{timeline->step, timeline->span, timeline->bubble,
                 std::move(timeline->peak_memory)};
}

int StagesOfModel(const Costs& costs, const std::vector<int>& stage_counts) {
  int fewest = 0;
  for (const int count : stage_counts) {
    if (count > 0 && (fewest == 0 || count < fewest) &&
        CheckCosts(costs, count).ok())
      fewest = count;
  }
  return fewest;
}

absl::StatusOr<Figures> PredictFigures(const Schedule& schedule,
                                       const Costs& costs, int model_stages) {
  const int stages = schedule.num_stages();
  if (model_stages == 0 || stages == 0) return PredictFigures(schedule, costs);
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, model_stages));
  PIPELOOM_ASSIGN_OR_RETURN(
      Figures figures,
      PredictFigures(schedule, SpreadCosts(costs, model_stages, stages)));
  figures.stage_share = static_cast<double>(model_stages) / stages;
  return figures;
}

absl::StatusOr<std::string> PrintFigures(
    const std::vector<SourceFigures>& results, OutputFormat format) {
  if (format == OutputFormat::kText) return ToTable(results);
  if (format == OutputFormat::kJson) return ToJson(results);
  return absl::InvalidArgumentError(absl::StrCat(
      "figures cannot be written as ", ToString(format), "; use text or json"));
}

}  // namespace pipeloom
