#include "executor/src/loss/guard_check.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "executor/src/loss/divisors.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

bool SumsDiffer(const std::vector<Branch>& branches) {
  return std::ranges::none_of(branches, &Branch::is_by_own_masks) &&
         std::ranges::any_of(branches, [&](const Branch& each) {
           return each.path != branches[0].path &&
                  each.answers != branches[0].answers;
         });
}

}  // namespace

// No trial need reach it, and the host has waited for the count already.
absl::Status GuardCheck::CheckFloor(const LossCall& seen) {
  const double share = seen.watch.value().branches().share_of_floor();
  if (share <= 0 || seen.loss.item<double>() != 0) return absl::OkStatus();
  share_of_floor_ += share * num_replicas_;
  if (share_of_floor_ < 1 - 1e-9) return absl::OkStatus();
  return AskForReduction(
      "it is 0 where a count is below a floor, as in `if mask.sum() < 10`, and "
      "the whole batch's count reaches that floor");
}

absl::Status GuardCheck::CheckGates(const LossCall& seen) {
  for (const at::Tensor& drops :
       seen.watch.value().branches().DropsIn(seen.loss)) {
    PIPELOOM_RETURN_IF_ERROR(AskForReductionIf(
        drops,
        "it drops a term that is not 0 by a yes or no of this microbatch's, as "
        "in `term * mask.any()`, which the whole batch need not share",
        audit_));
  }
  return absl::OkStatus();
}

absl::Status GuardCheck::Add(const LossCall& seen, bool has_whole_path) {
  const auto branch = seen.watch.value().branches().BranchOf(seen.loss);
  if (branch && has_whole_path) branches_.push_back(*branch);
  PIPELOOM_RETURN_IF_ERROR(CheckFloor(seen));
  return CheckGates(seen);
}

absl::Status GuardCheck::EndCall(bool may_be_sum) {
  share_of_floor_ = 0;
  // A mean's divisor shows whether it has stood aside for nothing.
  if (const auto branches = std::exchange(branches_, {});
      may_be_sum && SumsDiffer(branches)) {
    return AskForReduction(
        "it takes another path in some microbatches, as after `if mask.any()`, "
        "and not by a mask that picks or weighs its rows");
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
