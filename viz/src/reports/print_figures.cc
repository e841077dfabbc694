#include "pipeloom/viz/print_figures.h"

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "ir/src/formats/figures_json.h"
#include "pipeloom/ir/simulator.h"
#include "pipeloom/ir/status_macros.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"
#include "viz/src/draw/formats.h"
#include "viz/src/stage_share.h"

namespace pipeloom {
namespace {

// Past this many ranks, the table leaves the list of their peaks to the JSON.
constexpr int kListedRanks = 16;

// Past this many, one line stands for all whose costs were spread.
constexpr int kListedShares = 3;

// Past this many schedules, their parts of memory are left to the JSON.
constexpr int kMostWithParts = 4;

std::string FiguresAsJson(const std::vector<SourceFigures>& results) {
  nlohmann::json list = nlohmann::json::array();
  for (const SourceFigures& result : results) {
    const absl::StatusOr<Figures>& figures = result.figures;
    list.push_back(
        figures.ok() ? FiguresToJson(*figures)
                     : nlohmann::json{
                           {"error", std::string(figures.status().message())}});
    list.back()["source"] = result.source;
  }
  return DumpJson({{"results", list}});
}

std::string CsvText(std::string_view text) {
  return absl::StrCat(
      "\"", absl::StrReplaceAll(Printable(text), {{"\"", "\"\""}}), "\"");
}

std::string FiguresAsCsv(const std::vector<SourceFigures>& results) {
  std::string text =
      "source,ranks,stages,microbatches,step,span,bubble,peak_memory,stage_"
      "share,error\n";
  for (const auto& [source, figures, ranks, stages, microbatches, trains] :
       results) {
    // A spreadsheet would take such a file's name for a formula.
    const bool signed_name =
        source.size() > 1 && source.find_first_of("=+-@") == 0;
    absl::StrAppend(&text, CsvText((signed_name ? "./" : "") + source), ",");
    if (!figures.ok()) {
      absl::StrAppend(&text, ",,,,,,,,",
                      CsvText(std::string(figures.status().message())), "\n");
      continue;
    }
    absl::StrAppend(&text, ranks, ",", stages, ",", microbatches, ",");
    for (const double value : {figures->step, figures->span, figures->bubble,
                               figures->most_memory(), figures->stage_share})
      absl::StrAppend(&text, ExactNumber(value), ",");
    text += '\n';
  }
  return text;
}

std::string FiguresAsTable(const std::vector<SourceFigures>& results) {
  std::vector<std::vector<std::string>> rows = {
      {"schedule", "step", "a microbatch", "span", "bubble", "peak memory",
       "by rank"}};
  std::vector<std::string> shares;
  std::string on_host;
  std::set<int> microbatches;
  for (const SourceFigures& result : results) {
    const std::string source = Printable(result.source);
    const absl::StatusOr<Figures>& figures = result.figures;
    if (!figures.ok()) {
      rows.push_back({source, "-", "-", "-", "-", "-", "-"});
      continue;
    }
    std::vector<std::string> peaks;
    for (const double peak : figures->peak_memory) {
      if (peaks.size() <= kListedRanks)
        peaks.push_back(peaks.size() < kListedRanks ? Number(peak) : "...");
    }
    if (figures->has_units) {
      rows[0].back() = "on rank";
      peaks = {absl::StrCat(std::ranges::max_element(figures->peak_memory) -
                            figures->peak_memory.begin())};
    }
    const auto time = [&](double value) { return TimeText(*figures, value); };
    rows.push_back({source, time(figures->step),
                    time(figures->step / std::max(result.microbatches, 1)),
                    time(figures->span), Percent(figures->bubble),
                    MemoryText(figures->most_memory(), figures->has_units),
                    absl::StrJoin(peaks, " ")});
    if (figures->stage_share != 1)
      shares.push_back(viz::DescribeShare(source, *figures));
    if (!figures->host_memory.empty())
      on_host += Printable(result.source) + ": " + DescribeHostMemory(*figures);
    microbatches.insert(result.microbatches);
  }
  // The step for each microbatch says something only where their numbers
  // differ.
  for (std::vector<std::string>& row : rows) {
    if (microbatches.size() < 2) row.erase(row.begin() + 2);
  }
  if (shares.size() > kListedShares) {
    shares = {
        "the model is the same, so where there are more stages, each has a "
        "share of a stage's costs"};
  }
  std::string text =
      Table(rows, microbatches.size() < 2 ? "lrrrrl" : "lrrrrrl");
  const auto forward_only =
      std::ranges::count(results, false, &SourceFigures::trains);
  if (forward_only > 0 && forward_only < results.size()) {
    shares.push_back(absl::StrCat(
        Printable(
            std::ranges::find(results, false, &SourceFigures::trains)->source),
        forward_only > 1 ? absl::StrCat(" and ", forward_only - 1, " more have")
                         : " has",
        " no backward, and cannot train"));
  }
  for (const std::string& line : shares) absl::StrAppend(&text, line, "\n");
  text += on_host;
  for (const SourceFigures& result : results) {
    if (results.size() > kMostWithParts || !result.figures.ok() ||
        !HasParts(*result.figures))
      continue;
    absl::StrAppend(&text, "\n", Printable(result.source),
                    ", at each rank's peak\n",
                    PrintMemoryParts(*result.figures));
  }
  return text;
}

}  // namespace

std::string DescribeHostMemory(const Figures& figures) {
  if (figures.host_memory.empty()) return "";
  return absl::StrCat(
      "A rank has at most ",
      MemoryText(std::ranges::max(figures.host_memory), figures.has_units),
      " offloaded to its host.\n");
}

std::string PrintMemoryParts(const Figures& figures) {
  std::vector<std::vector<std::string>> rows = {{"rank"}};
  for (int rank = 0; rank < figures.parts.size(); ++rank)
    rows.push_back({absl::StrCat(rank)});
  const double most = figures.most_memory();
  const auto [unit, name] = most < 1e6   ? std::pair(1e3, "total, kB")
                            : most < 1e9 ? std::pair(1e6, "total, MB")
                                         : std::pair(1e9, "total, GB");
  const auto add = [&](const char* title, const auto& value) {
    rows[0].emplace_back(title);
    for (int rank = 0; rank < figures.parts.size(); ++rank) {
      const double memory = value(figures.parts[rank]);
      rows[rank + 1].push_back(figures.has_units
                                   ? absl::StrFormat("%.2f", memory / unit)
                                   : Number(memory));
    }
  };
  for (const MemoryPart& part : kMemoryParts)
    add(part.name, std::mem_fn(part.member));
  add(figures.has_units ? name : "total", std::mem_fn(&MemoryParts::total));
  return Table(rows, std::string(rows[0].size(), 'r'));
}

absl::StatusOr<Figures> PredictFigures(const Schedule& schedule,
                                       const Costs& costs) {
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, schedule.num_stages()));
  absl::StatusOr<Timeline> timeline = Simulate(schedule, costs);
  if (!timeline.ok())
    return absl::FailedPreconditionError(timeline.status().message());
  return Figures(*timeline);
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
  if (format == OutputFormat::kText) return FiguresAsTable(results);
  if (format == OutputFormat::kJson) return FiguresAsJson(results);
  if (format == OutputFormat::kCsv) return FiguresAsCsv(results);
  if (format == OutputFormat::kSvg) return viz::DrawScatter(results);
  return absl::InvalidArgumentError(
      absl::StrCat("figures cannot be written as ", ToString(format),
                   "; use text, json, csv or svg"));
}

}  // namespace pipeloom
