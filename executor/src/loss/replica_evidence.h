// What a replica's losses have shown that only other replicas' can refute.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_REPLICA_EVIDENCE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_REPLICA_EVIDENCE_H_

#include "executor/src/loss/even_branch.h"
#include "executor/src/loss/even_statistic.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/weigher.h"

namespace pipeloom::internal {

// It is of training, or of one evaluation. Methods may throw what libtorch
// throws.
struct ReplicaEvidence {
  // For a loss of one weight. It `is_uncounted` if nothing but trials shows
  // what it divides by.
  void Add(const LossCall& seen, const Weigher& weigher, bool is_uncounted);
  // The same for one whose value shows nothing.
  void AddBranch(const LossCall& seen);

  EvenStatistic statistic;
  EvenBranch branch;
  // The latest loss has added to either.
  bool may_differ = false;
  // An evaluation has given nothing but 0 and NaN, and shown no basis.
  bool is_blank = true;
  // Its basis has come from more than one plain divisor.
  bool rests_on_trials = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_REPLICA_EVIDENCE_H_
