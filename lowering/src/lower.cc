#include "pipeloom/lowering/lower.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lowering/src/passes/assign_streams.h"
#include "lowering/src/passes/buffer_cap.h"
#include "lowering/src/passes/timing.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/plan_checker.h"
#include "pipeloom/lowering/rewrites.h"

namespace pipeloom {
namespace {

absl::Status VerifyInput(const Schedule& schedule) {
  absl::Status status = Verify(schedule);
  if (status.ok() || !HasMessages(schedule) ||
      !Verify(WithoutMessages(schedule)).ok())
    return status;
  return absl::InvalidArgumentError(
      absl::StrCat(status.message(),
                   "\nOnly the messages are at fault: `pipeloom print --comms "
                   "--reorder` places them anew."));
}

absl::Status AddTiedWeights(const Schedule& schedule,
                            const CollectiveOptions& options,
                            std::vector<Collective>& list) {
  for (int weight = 0; weight < options.tied_stages.size(); ++weight) {
    std::set<int> ranks;
    for (int stage : options.tied_stages[weight]) {
      if (stage < 0 || stage >= schedule.num_stages()) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "tied weight %d is on stage %d, but the schedule has %d stages",
            weight, stage, schedule.num_stages()));
      }
      ranks.insert(schedule.placement[stage]);
    }
    if (ranks.empty()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("tied weight %d is on no stage", weight));
    }
    if (options.data_parallel) {
      for (int rank : ranks)
        list.push_back({CollectiveKind::kReplicaTiedGradients, weight, {rank}});
    }
    list.push_back(
        {CollectiveKind::kTiedGradients, weight, {ranks.begin(), ranks.end()}});
  }
  return absl::OkStatus();
}

// Every rank takes its share of this one list in order, so no two wait for each
// other crosswise.
absl::StatusOr<std::vector<Collective>> ListCollectives(
    const Schedule& schedule, const CollectiveOptions& options) {
  std::vector<Collective> list;
  std::vector<int> all_ranks(schedule.num_ranks());
  std::iota(all_ranks.begin(), all_ranks.end(), 0);
  if (HasBackward(schedule)) {
    for (int stage = 0; options.data_parallel && stage < schedule.num_stages();
         ++stage) {
      list.push_back({CollectiveKind::kReplicaGradients,
                      stage,
                      {schedule.placement[stage]}});
    }
    PIPELOOM_RETURN_IF_ERROR(AddTiedWeights(schedule, options, list));
    if (options.gradient_norm) {
      list.push_back({CollectiveKind::kGradientNorm, kNone, all_ranks});
      for (int group = 0; group < options.norm_groups; ++group) {
        for (int rank : all_ranks)
          list.push_back({CollectiveKind::kGroupGradientNorm, group, {rank}});
      }
    }
  }
  if (options.share_loss) {
    if (options.data_parallel) {
      list.push_back(
          {CollectiveKind::kReplicaLoss, kNone, {schedule.placement.back()}});
    }
    list.push_back({CollectiveKind::kLoss, kNone, all_ranks});
  }
  return list;
}

// Gives a valid schedule all its messages, within the cap on buffers.
absl::StatusOr<internal::Placement> Place(const Schedule& schedule,
                                          bool has_messages,
                                          const LowerOptions& options,
                                          const std::vector<int>& caps) {
  PIPELOOM_ASSIGN_OR_RETURN(
      internal::Timing timing,
      has_messages
          ? internal::PredictTiming(WithoutMessages(schedule), options.costs)
          : internal::PredictTiming(schedule, options.costs));
  internal::Placement placement = {
      has_messages ? schedule : internal::PlaceMessagesAt(schedule, timing),
      std::move(timing)};
  if (caps.empty()) return placement;
  if (!has_messages && !internal::CheckBuffers(placement.schedule, caps).ok()) {
    PIPELOOM_ASSIGN_OR_RETURN(
        placement, internal::PlaceWithin(schedule, options.costs, caps));
  }
  PIPELOOM_RETURN_IF_ERROR(internal::CheckBuffers(placement.schedule, caps));
  return placement;
}

// For each rank, or empty if there is none.
absl::StatusOr<std::vector<int>> CapsToKeep(const Schedule& schedule,
                                            const LowerOptions& options) {
  const int most =
      options.max_buffers.value_or(std::numeric_limits<int>::max());
  if (options.costs.boundary.is_zero())
    return std::vector<int>(options.max_buffers ? schedule.num_ranks() : 0,
                            most);
  PIPELOOM_ASSIGN_OR_RETURN(std::vector<int> caps, BufferCaps(schedule));
  for (int& cap : caps) cap = std::min(cap, most);
  return caps;
}

void MoveReductionsLast(Schedule& schedule) {
  for (std::vector<Action>& row : schedule.rows) {
    std::ranges::stable_partition(row, [](const Action& action) {
      return action.kind != ActionKind::kReduceGrad;
    });
  }
}

}  // namespace

std::string ToString(StreamMode streams) {
  return streams == StreamMode::kOne ? "one" : "link";
}

absl::StatusOr<StreamMode> ParseStreamMode(std::string_view name) {
  for (const StreamMode streams : {StreamMode::kOne, StreamMode::kLink}) {
    if (name == ToString(streams)) return streams;
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "unknown streams \"%s\"; choose one or link", std::string(name)));
}

absl::StatusOr<Plan> Lower(const Schedule& schedule,
                           const LowerOptions& options) {
  // Predicting the times verifies the compute, which may be all there is.
  const bool compute_only = IsAllCompute(schedule);
  if (!compute_only) PIPELOOM_RETURN_IF_ERROR(VerifyInput(schedule));
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<int> caps,
                            CapsToKeep(schedule, options));
  PIPELOOM_ASSIGN_OR_RETURN(
      internal::Placement placed,
      Place(schedule, !compute_only && HasMessages(schedule), options, caps));
  PIPELOOM_ASSIGN_OR_RETURN(std::vector<Collective> collectives,
                            ListCollectives(schedule, options.collectives));
  if (options.collectives.data_parallel) {
    placed.schedule =
        InsertSharding(std::move(placed.schedule), {.reduce_grad = true});
  }
  if (options.fence == Fence::kReductions) MoveReductionsLast(placed.schedule);

  PIPELOOM_ASSIGN_OR_RETURN(
      const internal::CopyTurns copies,
      internal::PlanCopies(schedule,
                           options.copy_costs.value_or(options.costs)));

  Plan plan =
      internal::AssignStreams(placed.schedule, placed.timing,
                              std::move(collectives), options, caps, copies);
  if (const absl::Status status =
          CheckPlan(plan, {options.max_buffers, options.paired_groups, caps});
      !status.ok()) {
    return absl::InternalError(
        absl::StrCat("lowering made a Plan that fails its check, which is a "
                     "bug in pipeloom: ",
                     status.message()));
  }
  return plan;
}

}  // namespace pipeloom
