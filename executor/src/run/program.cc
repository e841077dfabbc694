#include "executor/src/run/program.h"

#include <set>
#include <vector>

#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/lower.h"
#include "pipeloom/lowering/plan_checker.h"
#include "pipeloom/lowering/rewrites.h"

namespace pipeloom::internal {
namespace {

// What the executor is set up for: all of a Plan but its name and its steps.
Plan Frame(const Plan& plan) {
  return {.num_microbatches = plan.num_microbatches,
          .placement = plan.placement,
          .skips = plan.skips,
          .sends_shapes = plan.sends_shapes,
          .collectives = plan.collectives,
          .ranks = std::vector<RankPlan>(plan.num_ranks())};
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const Schedule& schedule,
                              const ExecutorOptions& options,
                              const Agreement& agreement, bool send_shapes) {
  LowerOptions lower = {
      .costs = options.costs,
      .send_shapes = send_shapes,
      .collectives = {
          .data_parallel = options.data_parallel != nullptr,
          .gradient_norm = true,
          .norm_groups = static_cast<int>(options.shard_groups.size()),
          .share_loss = options.share_loss}};
  for (const auto& entry : agreement.tied)
    lower.collectives.tied_stages.push_back(entry.second);
  PIPELOOM_ASSIGN_OR_RETURN(
      Plan plan, Lower(InsertSharding(schedule, agreement.sharding), lower));
  if (options.edit_plan) {
    const Plan frame = Frame(plan);
    options.edit_plan(plan);
    if (!options.check_plan) return plan;
    if (Frame(plan) != frame) {
      return absl::InvalidArgumentError(
          "edit_plan may change a Plan's steps, but not its ranks, stages, "
          "microbatches, skips, collectives or sends_shapes");
    }
    PIPELOOM_RETURN_IF_ERROR(CheckPlan(plan));
  }
  return plan;
}

std::vector<Link> LinksOf(const Plan& plan, const Agreement& agreement) {
  std::set<Link> links;
  for (int rank = 0; rank < plan.num_ranks(); ++rank) {
    for (const PlanStep& step : plan.ranks[rank].steps) {
      if (step.kind == StepKind::kTransfer && IsSend(step.action.kind))
        links.insert({rank, plan.Peer(step.action)});
    }
  }
  for (const auto& entry : agreement.tied) {
    for (int source : entry.second) {
      for (int destination : entry.second) {
        const Link link = {plan.placement[source], plan.placement[destination]};
        if (link.source != link.destination) links.insert(link);
      }
    }
  }
  return {links.begin(), links.end()};
}

}  // namespace pipeloom::internal
