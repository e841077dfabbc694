#include "pipeloom/schedules/report.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeloom/ir/json.h"
#include "pipeloom/ir/text.h"

namespace pipeloom {
namespace {

using Row = std::vector<std::string>;

// `align` has an 'l' or an 'r' for each column.
std::string Table(const std::vector<Row>& rows, std::string_view align) {
  std::vector<size_t> widths(align.size());
  for (const Row& row : rows) {
    for (int i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (int i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += align[i] == 'r' ? padding + row[i] : row[i] + padding;
      line += "  ";
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string Rounded(double value) { return absl::StrFormat("%.8g", value); }
std::string Exact(double value) { return absl::StrFormat("%.17g", value); }
const char* Boolean(bool value) { return value ? "true" : "false"; }

std::string Describe(const StagesPerRank& range) {
  if (range.min == range.max) return absl::StrCat(range.min);
  if (range.max != StagesPerRank::kUnlimited) {
    return absl::StrCat(range.min, "-", range.max);
  }
  return range.min == 1 ? "any" : absl::StrCat(range.min, "+");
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
                    Rounded(work), range.recompute ? "recomputes" : ""});
  }
  return Table(rows, "rrlrl");
}

}  // namespace

std::string ListAsText(const Registry& registry) {
  std::vector<Row> rows = {{"name", "v", "bubble", "memory", "what it does"}};
  for (const Generator* generator : registry.List()) {
    rows.push_back({generator->name, Describe(generator->stages_per_rank),
                    Printable(generator->bubble), Printable(generator->memory),
                    Printable(generator->summary)});
  }
  return Table(rows, "lllll") + R"(
Write NAME:p=RANKS,m=MICROBATCHES[,v=STAGES_PER_RANK]. PyTorch's names work too.
F, I and W are a rank's time for one microbatch: forward, input gradient, weight
gradient. The bubble is a rank's idle time in its span, with a full pipeline and
free messages; for the V schedules, also with F = I = W. Memory counts the
microbatches that a rank holds in all its stages at once.
)";
}

std::string ListAsJson(const Registry& registry) {
  const auto quote = [](std::string* out, const std::string& text) {
    out->append(JsonString(text));
  };
  const auto entry = [&](std::string* out, const Generator* generator) {
    const StagesPerRank& range = generator->stages_per_rank;
    absl::StrAppendFormat(
        out,
        R"(  {"name": %s, "aliases": [%s], "summary": %s, "bubble": %s, )"
        R"("memory": %s, "forward_only": %s, )"
        R"("stages_per_rank": {"min": %d, "max": %s, "default": %d}})",
        JsonString(generator->name),
        absl::StrJoin(generator->aliases, ", ", quote),
        JsonString(generator->summary), JsonString(generator->bubble),
        JsonString(generator->memory), Boolean(generator->forward_only),
        range.min,
        range.max == StagesPerRank::kUnlimited ? "null"
                                               : absl::StrCat(range.max),
        range.usual);
  };
  return absl::StrCat("{\"schedules\": [\n",
                      absl::StrJoin(registry.List(), ",\n", entry), "\n]}\n");
}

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
    rows.push_back({named.name, Rounded(named.value), gap(named.value),
                    Rounded(named.peak_memory),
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
        &text,
        "%.3f times as fast as %s, the best named schedule that fits%s.\n",
        rival->value / result.value, rival->name,
        has_layers ? ", on an even split" : "");
  }
  absl::StrAppendFormat(&text, "Stopped after %d iterations: %s.\n",
                        result.iterations, TextOf(result.stop).reason);
  return text;
}

std::string TuneReportAsJson(const TuneResult& result) {
  const auto entry = [](std::string* out, const TuneResult::Named& named) {
    absl::StrAppendFormat(
        out, R"(  {"name": %s, "value": %s, "peak_memory": %s, "fits": %s})",
        JsonString(named.name), Exact(named.value), Exact(named.peak_memory),
        Boolean(named.fits));
  };
  return absl::StrFormat(
      R"({"objective": "%s", "value": %s, "lower_bound": %s, "peak_memory": %s, )"
      R"("stages_per_rank": %d, "stop": "%s", "iterations": %d, "named": [)"
      "\n%s\n]}\n",
      NameOf(result.objective), Exact(result.value), Exact(result.lower_bound),
      Exact(result.peak_memory),
      result.schedule.num_stages() / std::max(1, result.schedule.num_ranks()),
      TextOf(result.stop).key, result.iterations,
      absl::StrJoin(result.named, ",\n", entry));
}

}  // namespace pipeloom
