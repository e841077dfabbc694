// What replicas compare of their losses at the end of a call. Each has checked
// its own microbatches against each other, and no other replica's.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_LOSS_VOTES_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_LOSS_VOTES_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "executor/src/agreement/forum.h"
#include "executor/src/loss/loss_study.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class LossVotes {
 public:
  // It takes a ballot's votes from here on.
  static constexpr int kFirstQuestion = 13;

  LossVotes(LossStudy& study, Weigher& weigher, int replica)
      : study_(study), weigher_(weigher), replica_(replica) {}

  void Cast(const Call& call, Ballot& ballot);
  // After the meeting. All replicas call `meet` once more, or none does.
  using Meet = absl::FunctionRef<absl::Status(Ballot&)>;
  absl::Status Judge(const Call& call, const Ballot& ballot, Meet meet);

 private:
  // For a `ballot` that shows a need for the second meeting.
  absl::Status CompareEvidence(const ReplicaEvidence& own, Basis basis,
                               const Ballot& ballot, Meet meet) const;

  LossStudy& study_;
  Weigher& weigher_;
  const int replica_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_LOSS_VOTES_H_
