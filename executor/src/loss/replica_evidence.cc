#include "executor/src/loss/replica_evidence.h"

#include <ATen/ATen.h>

#include <optional>

namespace pipeloom::internal {

void ReplicaEvidence::AddBranch(const LossCall& seen) {
  const std::optional<Branch> taken =
      seen.watch.value().branches().BranchOf(seen.loss);
  if (taken) branch.Add(*taken, seen.microbatch);
  may_differ = taken.has_value();
}

void ReplicaEvidence::Add(const LossCall& seen, const Weigher& weigher,
                          bool is_uncounted) {
  const OpWatch& watch = seen.watch.value();
  const int microbatch = seen.microbatch;
  Tensors statistics = watch.StatisticsIn(seen.loss);
  AddBranch(seen);
  may_differ |= is_uncounted || !statistics.empty();
  // What weighs nothing shows nothing of the weights.
  if (!is_uncounted && weigher.Peek(microbatch) == 0) return;
  if (is_uncounted) {
    // It may divide by any of these.
    Tensors counts = watch.masks() ? watch.masks()->Counts() : Tensors();
    counts.push_back(at::scalar_tensor(
        weigher.count(weigher.basis(), microbatch), at::kDouble));
    for (const at::Tensor& each : counts)
      statistics.push_back(each / weigher.count(Basis::kRows, microbatch));
  }
  statistic.Add(statistics, microbatch);
}

}  // namespace pipeloom::internal
