// Trials show nothing of a branch on the data that all of a step's microbatches
// take alike, so replicas must agree on it.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_EVEN_BRANCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_EVEN_BRANCH_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "executor/src/loss/branch_watch.h"
#include "executor/src/loss/weigher.h"

namespace pipeloom::internal {

// It holds the calls since the replicas last met. Methods may throw what
// libtorch throws.
class EvenBranch {
 public:
  void Add(Branch branch, int microbatch);
  // After a call's last loss.
  void EndCall(const Weigher& weigher);

  // Replicas that agree on it need compare no more. It is empty if the host has
  // asked nothing.
  std::optional<uint64_t> Digest() const;
  // For each call, those of the microbatches that weigh anything under `basis`.
  // It may wait for the device.
  std::vector<std::vector<Branch>> Weighed(Basis basis) const;

 private:
  struct Loss {
    Branch branch;
    int microbatch;
    Totals counts = {};
  };
  struct InCall {
    std::vector<Loss> losses;
    // If this is defined, it stands in for their counts.
    at::Tensor device_counts;
  };

  InCall running_;
  std::vector<InCall> calls_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_EVEN_BRANCH_H_
