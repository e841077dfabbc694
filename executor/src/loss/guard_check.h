// Refuses a guard, such as `if mask.any()`, that makes a microbatch's loss 0
// where the whole batch's rows would count.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_GUARD_CHECK_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_GUARD_CHECK_H_

#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/loss/branch_watch.h"
#include "executor/src/loss/loss_call.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class GuardCheck {
 public:
  GuardCheck(int num_replicas, Audit& audit)
      : num_replicas_(num_replicas), audit_(audit) {}

  // For each loss. It `has_whole_path` if its watch has seen all of that.
  absl::Status Add(const LossCall& seen, bool has_whole_path);
  absl::Status EndCall(bool may_be_sum);

 private:
  absl::Status CheckFloor(const LossCall& seen);
  absl::Status CheckGates(const LossCall& seen);

  const int num_replicas_;
  Audit& audit_;

  // The rest is of one call.
  std::vector<Branch> branches_;
  // BranchWatch's, summed over the losses that are 0.
  double share_of_floor_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_GUARD_CHECK_H_
