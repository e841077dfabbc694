// The three parts of CheckPlan(). Each trusts the ones before it. Not a public
// API.

#ifndef PIPELOOM_LOWERING_SRC_CHECKER_CHECKS_H_
#define PIPELOOM_LOWERING_SRC_CHECKER_CHECKS_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Every number is in range, and every step is on its stream and its rank.
absl::Status CheckIndices(const Plan& plan);
// Within each rank: all work is done once and in order, and streams do not
// race.
absl::Status CheckDataflow(const Plan& plan);
// Between ranks: sends meet their receives, and nobody waits for ever.
absl::Status CheckRendezvous(const Plan& plan, bool paired_groups);

// Calls `check(rank)` on every rank, maybe on several at once. Returns the
// error of the lowest that has one.
absl::Status CheckEachRank(const Plan& plan,
                           const std::function<absl::Status(int)>& check);

// "rank 1, step 7 (1RECV_F0 in slot 0)"
std::string DescribeStep(const Plan& plan, int rank, int position);
absl::Status StepError(const Plan& plan, int rank, int position,
                       const std::string& problem);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_LOWERING_SRC_CHECKER_CHECKS_H_
