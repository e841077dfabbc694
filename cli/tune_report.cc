#include "cli/tune_report.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "pipeloom/viz/print_figures.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

using Row = std::vector<std::string>;

std::string Rounded(double value) { return absl::StrFormat("%.8g", value); }

std::string Time(const TuneResult& result, double time) {
  return result.costs.has_units ? Number(time) + " ms" : Rounded(time);
}

std::string Memory(const TuneResult& result, double memory) {
  return result.costs.has_units ? MemoryText(memory, true) : Rounded(memory);
}

std::string Title(const TuneResult::Named& named) {
  return Printable(named.name) +
         (named.recomputes ? " with recomputation" : "");
}

// A long list is cut to the fastest that fit, and a few that do not.
std::vector<TuneResult::Named> Shown(std::vector<TuneResult::Named> named) {
  if (named.size() <= 16) return named;
  std::array<int, 2> left = {3, 6};
  std::erase_if(named,
                [&](const auto& each) { return left[each.fits]-- <= 0; });
  return named;
}

const char* NameOf(Objective objective) {
  return objective == Objective::kStep ? "step" : "span";
}

struct StopText {
  const char* key;
  const char* reason;
};

StopText TextOf(TuneResult::Stop stop) {
  switch (stop) {
    case TuneResult::Stop::kBound:
      return {"bound", "no other order of these stages is faster"};
    case TuneResult::Stop::kConverged:
      return {"converged", "longer searches gained nothing"};
    case TuneResult::Stop::kBudget:
      return {"budget", "the budget ran out"};
    case TuneResult::Stop::kInterrupted:
      break;
  }
  return {"interrupted", "interrupted"};
}

std::string LayerTable(const TuneResult& result) {
  std::vector<Row> rows = {{"stage", "rank", "layers", "F+I+W", ""}};
  for (int stage = 0; stage < result.split.num_stages(); ++stage) {
    const LayerRange& range = result.split.stages[stage];
    const double work = result.costs.Duration(Action::F(stage, 0)) +
                        result.costs.Duration(Action::B(stage, 0));
    rows.push_back({absl::StrCat(stage),
                    absl::StrCat(result.schedule.placement[stage]),
                    range.end == range.begin + 1
                        ? absl::StrCat(range.begin)
                        : absl::StrCat(range.begin, "-", range.end - 1),
                    Time(result, work), range.recompute ? "recomputes" : ""});
  }
  return Table(rows, "rrlrl");
}

}  // namespace

std::string TuneReportAsText(const TuneResult& result) {
  const auto gap = [&](double value) -> std::string {
    if (result.lower_bound <= 0) return "-";
    return absl::StrFormat(
        "+%.2f%%", std::max(0.0, 100 * ((value / result.lower_bound) - 1)));
  };
  std::vector<Row> rows = {
      {"schedule", NameOf(result.objective), "over bound", "peak memory", ""},
      {"lower bound", Time(result, result.lower_bound)},
      {"tuned", Time(result, result.value), gap(result.value),
       Memory(result, result.peak_memory)}};
  const std::vector<TuneResult::Named> shown = Shown(result.named);
  for (const TuneResult::Named& named : shown) {
    rows.push_back({Title(named), Time(result, named.value), gap(named.value),
                    Memory(result, named.peak_memory),
                    named.fits ? "" : "does not fit"});
    // The bound holds only for schedules that fit.
    if (!named.fits) rows.back()[2] = "-";
  }
  const bool has_layers = !result.split.stages.empty();
  std::string text = has_layers ? LayerTable(result) + "\n" : "";
  if (result.costs.has_units)
    absl::StrAppend(&text, PrintMemoryParts(result.figures), "\n");
  absl::StrAppend(&text, Table(rows, "lrrrl"));
  if (const size_t rest = result.named.size() - shown.size(); rest > 0)
    absl::StrAppend(&text, "and ", rest, " more, which --report lists\n");
  text += '\n' + DescribeHostMemory(result.figures);
  const auto rival =
      std::ranges::find_if(result.named, &TuneResult::Named::fits);
  if (rival != result.named.end() && result.value > 0) {
    absl::StrAppendFormat(
        &text, "%.3f times as fast as %s, %s%s.\n", rival->value / result.value,
        Title(*rival),
        result.has_start ? "the start" : "the best named schedule that fits",
        has_layers ? ", on an even split" : "");
  }
  if (result.layout) {
    absl::StrAppend(
        &text, "The split for Megatron: --pipeline-model-parallel-layout '",
        *result.layout, "'\n");
  }
  absl::StrAppendFormat(&text, "Stopped after %d iterations: %s.\n",
                        result.iterations, TextOf(result.stop).reason);
  return text;
}

std::string TuneReportAsJson(const TuneResult& result) {
  nlohmann::json named = nlohmann::json::array();
  for (const TuneResult::Named& one : result.named) {
    named.push_back({{"name", one.name},
                     {"value", one.value},
                     {"peak_memory", one.peak_memory},
                     {"fits", one.fits},
                     {"recompute", one.recomputes}});
  }
  const Schedule& schedule = result.schedule;
  return DumpJson(
      {{"objective", NameOf(result.objective)},
       {"value", result.value},
       {"lower_bound", result.lower_bound},
       {"peak_memory", result.peak_memory},
       {"host_memory", result.figures.host_memory.empty()
                           ? 0
                           : std::ranges::max(result.figures.host_memory)},
       {"stages_per_rank",
        schedule.num_stages() / std::max(1, schedule.num_ranks())},
       {"stop", TextOf(result.stop).key},
       {"iterations", result.iterations},
       {"layout",
        result.layout ? nlohmann::json(*result.layout) : nlohmann::json()},
       {"named", named}});
}

}  // namespace pipeloom
