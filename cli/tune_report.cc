#include "cli/tune_report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "support/json.h"
#include "support/strings.h"
#include "support/text.h"

namespace pipeloom {
namespace {

using Row = std::vector<std::string>;

std::string Rounded(double value) { return absl::StrFormat("%.8g", value); }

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
                    Rounded(work), range.recompute ? "recomputes" : ""});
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
      {"lower bound", Rounded(result.lower_bound)},
      {"tuned", Rounded(result.value), gap(result.value),
       Rounded(result.peak_memory)}};
  for (const TuneResult::Named& named : result.named) {
    rows.push_back({Printable(named.name), Rounded(named.value),
                    gap(named.value), Rounded(named.peak_memory),
                    named.fits ? "" : "does not fit"});
    // The bound holds only for schedules that fit.
    if (!named.fits) rows.back()[2] = "-";
  }
  const bool has_layers = !result.split.stages.empty();
  std::string text = has_layers ? LayerTable(result) + "\n" : "";
  absl::StrAppend(&text, Table(rows, "lrrrl"), "\n");
  const auto rival =
      std::ranges::find_if(result.named, &TuneResult::Named::fits);
  if (rival != result.named.end() && result.value > 0) {
    absl::StrAppendFormat(
        &text, "%.3f times as fast as %s, %s%s.\n", rival->value / result.value,
        Printable(rival->name),
        result.has_start ? "the start" : "the best named schedule that fits",
        has_layers ? ", on an even split" : "");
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
                     {"fits", one.fits}});
  }
  const Schedule& schedule = result.schedule;
  return DumpJson({{"objective", NameOf(result.objective)},
                   {"value", result.value},
                   {"lower_bound", result.lower_bound},
                   {"peak_memory", result.peak_memory},
                   {"stages_per_rank",
                    schedule.num_stages() / std::max(1, schedule.num_ranks())},
                   {"stop", TextOf(result.stop).key},
                   {"iterations", result.iterations},
                   {"named", named}});
}

}  // namespace pipeloom
