#include "pipeloom/lowering/plan_checker.h"

#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lowering/src/checker/checks.h"
#include "lowering/src/for_each_rank.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom {
namespace internal {

absl::Status CheckEachRank(const Plan& plan,
                           const std::function<absl::Status(int)>& check) {
  size_t size = 0;
  for (const RankPlan& rank : plan.ranks) size += rank.steps.size();
  std::vector<absl::Status> results(plan.num_ranks());
  ForEachRank(plan.num_ranks(), size,
              [&](int rank) { results[rank] = check(rank); });
  for (const absl::Status& result : results) PIPELOOM_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

std::string DescribeStep(const Plan& plan, int rank, int position) {
  return absl::StrCat("rank ", rank, ", step ", position, " (",
                      ToString(plan.ranks[rank].steps[position]), ")");
}

absl::Status StepError(const Plan& plan, int rank, int position,
                       const std::string& problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(DescribeStep(plan, rank, position), ": ", problem));
}

}  // namespace internal

absl::Status CheckPlan(const Plan& plan, const PlanTerms& terms) {
  // The dataflow shows that a message has a slot to itself all its life.
  if (terms.max_buffers && MostBuffers(plan) > *terms.max_buffers) {
    return absl::InvalidArgumentError(
        absl::StrCat("a rank has ", MostBuffers(plan),
                     " message buffers, and may have ", *terms.max_buffers));
  }
  const std::vector<int>& caps = terms.buffers_by_rank;
  for (int rank = 0; rank < std::min(caps.size(), plan.ranks.size()); ++rank) {
    if (plan.ranks[rank].num_slots <= caps[rank]) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("rank ", rank, " has ", plan.ranks[rank].num_slots,
                     " message buffers, and may have ", caps[rank]));
  }
  PIPELOOM_RETURN_IF_ERROR(internal::CheckIndices(plan));
  PIPELOOM_RETURN_IF_ERROR(internal::CheckDataflow(plan));
  return internal::CheckRendezvous(plan, terms.paired_groups);
}

}  // namespace pipeloom
