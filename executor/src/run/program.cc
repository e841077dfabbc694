#include "executor/src/run/program.h"

#include <set>
#include <utility>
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

std::set<Link> QueuedLinks(const Plan& plan) {
  std::set<Link> links;
  for (int rank = 0; rank < plan.num_ranks(); ++rank) {
    for (const auto& [queue, link] : LinksOfQueues(plan, rank))
      links.insert(link);
  }
  return links;
}

}  // namespace

absl::StatusOr<Plan> MakePlan(const Schedule& schedule,
                              const ExecutorOptions& options,
                              const Agreement& agreement, LowerOptions lower) {
  lower.collectives = {
      .data_parallel = options.data_parallel != nullptr,
      .reduce_at_once = !options.transport->stream().has_value(),
      .gradient_norm = true,
      .norm_groups = static_cast<int>(options.shard_groups.size()),
      .share_loss = options.share_loss};
  lower.streams = agreement.streams;
  lower.fence = agreement.fence;
  lower.paired_groups = agreement.host_channel;
  // Measured times must not move the peak that the trainer has counted on.
  lower.copy_costs = options.costs;
  if (options.costs.offload.is_zero())
    lower.copy_costs->offload = options.costs.forward;
  for (const auto& entry : agreement.tied)
    lower.collectives.tied_stages.push_back(entry.second);
  Schedule rewritten = InsertSharding(schedule, agreement.sharding);
  if (!agreement.keeps_pairs) rewritten = SplitPairs(std::move(rewritten));
  PIPELOOM_ASSIGN_OR_RETURN(Plan plan, Lower(rewritten, lower));
  if (options.edit_plan) {
    const Plan frame = Frame(plan);
    const std::set<Link> queued = QueuedLinks(plan);
    options.edit_plan(plan);
    if (!options.check_plan) return plan;
    if (Frame(plan) != frame) {
      return absl::InvalidArgumentError(
          "edit_plan may change a Plan's steps, but not its ranks, stages, "
          "microbatches, skips, collectives or sends_shapes");
    }
    PIPELOOM_RETURN_IF_ERROR(
        CheckPlan(plan, {options.max_message_buffers, lower.paired_groups}));
    if (QueuedLinks(plan) != queued) {
      return absl::InvalidArgumentError(
          "edit_plan may not change which links have a queue of their own");
    }
  }
  return plan;
}

}  // namespace pipeloom::internal
