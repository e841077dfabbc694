#include "pipeloom/viz/explain.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "ir/src/formats/figures_json.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/tune.h"
#include "support/json.h"

namespace pipeloom {
namespace {

using Json = nlohmann::json;

constexpr int kLongestGaps = 5;

Json ActionAsJson(const Schedule& schedule, ActionRef at) {
  return at.rank == kNone ? Json() : Json(ToString(schedule.at(at)));
}

Json RankAsJson(const Explanation& explanation, int rank) {
  const RankAnalysis& account = explanation.analysis.ranks[rank];
  Json alive = Json::array();
  for (const Activation& held : account.alive) {
    alive.push_back({{"stage", held.stage},
                     {"microbatch", held.microbatch},
                     {"memory", held.memory},
                     {"awaits_weight", held.awaits_weight}});
  }
  return {{"rank", rank},
          {"busy", account.busy},
          {"idle",
           {{"warm_up", account.warm_up},
            {"activations", account.activations},
            {"gradients", account.gradients},
            {"message_order", account.held},
            {"transfers", account.transfers},
            {"reloads", account.copies},
            {"drain", account.drain}}},
          {"peak_memory", explanation.analysis.timeline.peak_memory[rank]},
          {"peak_at", ActionAsJson(explanation.schedule, account.peak)},
          {"alive", std::move(alive)}};
}

Json ExplanationAsJson(const Explanation& explanation) {
  const Schedule& schedule = explanation.schedule;
  const Timeline& timeline = explanation.analysis.timeline;
  const auto known = [](const std::optional<double>& value) {
    return value ? Json(*value) : Json();
  };
  Json json = FiguresToJson(timeline);
  json["source"] = schedule.name;
  json["lower_bound"] = known(explanation.bound);
  json["lower_bound_with_any_memory"] =
      known(explanation.bound_with_any_memory);
  std::vector<std::string> path;
  std::vector<double> delays;
  for (const PathStep& step : explanation.analysis.critical_path) {
    path.push_back(ToString(schedule.at(step.at)));
    delays.push_back(step.delay);
  }
  json["critical_path"] = path;
  json["critical_path_delays"] = delays;
  for (const int rank : explanation.ranks)
    json["ranks"].push_back(RankAsJson(explanation, rank));
  json["gaps"] = Json::array();
  for (const Gap& gap : explanation.gaps) {
    json["gaps"].push_back(
        {{"rank", gap.next.rank},
         {"start", gap.time.start},
         {"end", gap.time.end},
         {"action", ActionAsJson(schedule, gap.next)},
         {"waits_for", ActionAsJson(schedule, gap.cause.input)},
         {"why", Describe(gap, schedule)}});
  }
  json["advice"] = nullptr;
  if (const std::optional<Advice>& advice = explanation.advice) {
    json["advice"] = FiguresToJson(advice->figures);
    json["advice"]["move"] =
        advice->move ? Json(ToString(*advice->move)) : Json();
    json["advice"]["reorder"] = advice->reorder;
  }
  return json;
}

}  // namespace

absl::StatusOr<Explanation> Explain(Schedule schedule,
                                    const ExplainOptions& options) {
  const Costs& costs = options.costs;
  PIPELOOM_RETURN_IF_ERROR(CheckCosts(costs, schedule.num_stages()));
  absl::StatusOr<Analysis> analysis = Analyze(schedule, costs);
  if (!analysis.ok())
    return absl::FailedPreconditionError(analysis.status().message());
  Explanation result{.costs = WithMessageOverhead(costs, schedule.placement,
                                                  StageGraph(schedule)),
                     .analysis = *std::move(analysis)};
  const Timeline& timeline = result.analysis.timeline;
  PIPELOOM_ASSIGN_OR_RETURN(result.ranks,
                            options.ranks.AmongRanks(schedule.num_ranks()));
  result.gaps =
      LongestGaps(schedule, result.analysis, result.ranks, kLongestGaps);
  result.bound = BoundOnStep(schedule, costs, timeline.most_memory());
  result.bound_with_any_memory = BoundOnStep(schedule, costs);
  // An edit that needs no more memory is the better advice.
  result.advice = AdviseOnStep(
      schedule, result.analysis, costs, [&](const Figures& figures) {
        return figures.most_memory() <= timeline.most_memory() * (1 + 1e-9);
      });
  if (!result.advice)
    result.advice = AdviseOnStep(schedule, result.analysis, costs);
  result.schedule = std::move(schedule);
  return result;
}

std::string ExplanationsAsJson(const std::vector<Explanation>& explanations) {
  Json json = {{"results", Json::array()}};
  for (const Explanation& explanation : explanations)
    json["results"].push_back(ExplanationAsJson(explanation));
  return DumpJson(json);
}

}  // namespace pipeloom
