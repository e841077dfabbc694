#include "pipeloom/lowering/plan_checker.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/lowering/checker/checks.h"

namespace pipeloom {
namespace internal {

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

absl::Status CheckPlan(const Plan& plan) {
  PIPELOOM_RETURN_IF_ERROR(internal::CheckIndices(plan));
  PIPELOOM_RETURN_IF_ERROR(internal::CheckDataflow(plan));
  return internal::CheckRendezvous(plan);
}

}  // namespace pipeloom
