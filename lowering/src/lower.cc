#include "pipeloom/lowering/lower.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lowering/src/passes/assign_streams.h"
#include "lowering/src/passes/timing.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/ir/verifier.h"
#include "pipeloom/lowering/plan_checker.h"
#include "pipeloom/lowering/rewrites.h"

namespace pipeloom {
namespace {

bool HoldsOnlyCompute(const Schedule& schedule) {
  return std::ranges::all_of(schedule.rows, [](const std::vector<Action>& row) {
    return std::ranges::all_of(row, IsCompute, &Action::kind);
  });
}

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

}  // namespace

absl::StatusOr<Plan> Lower(const Schedule& schedule,
                           const LowerOptions& options) {
  // Predicting the times verifies the compute, which may be all there is.
  const bool compute_only = HoldsOnlyCompute(schedule);
  if (!compute_only) PIPELOOM_RETURN_IF_ERROR(VerifyInput(schedule));
  const bool has_messages = !compute_only && HasMessages(schedule);
  PIPELOOM_ASSIGN_OR_RETURN(
      const internal::Timing timing,
      has_messages
          ? internal::PredictTiming(WithoutMessages(schedule), options.costs)
          : internal::PredictTiming(schedule, options.costs));
  PIPELOOM_ASSIGN_OR_RETURN(std::vector<Collective> collectives,
                            ListCollectives(schedule, options.collectives));
  Schedule placed =
      has_messages ? schedule : internal::PlaceMessagesAt(schedule, timing);
  if (options.collectives.data_parallel) {
    placed = InsertSharding(std::move(placed), {.reduce_grad = true});
  }
  Plan plan = internal::AssignStreams(placed, timing, std::move(collectives),
                                      options.send_shapes);
  if (const absl::Status status = CheckPlan(plan); !status.ok()) {
    return absl::InternalError(
        absl::StrCat("lowering made a Plan that fails its check, which is a "
                     "bug in pipeloom: ",
                     status.message()));
  }
  return plan;
}

}  // namespace pipeloom
