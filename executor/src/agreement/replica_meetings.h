// What one rank settles with the same rank of the other replicas.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_REPLICA_MEETINGS_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_REPLICA_MEETINGS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/agreement/forum.h"
#include "executor/src/agreement/loss_votes.h"
#include "executor/src/agreement/minutes.h"
#include "executor/src/agreement/shared_group.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/loss_study.h"
#include "executor/src/loss/outcome.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/startup/handshake.h"

namespace pipeloom::internal {

// Replicas may make different numbers of steps that reduce nothing. One that is
// ahead answers the others until they have caught up. It does so where it holds
// up no rank of its own pipeline: before its step, or after its last action if
// the others' forwards may need its own, as for DDP's broadcast of buffers.
class ReplicaMeetings {
 public:
  ReplicaMeetings(const ExecutorOptions& options, const Agreement& agreement,
                  Account& account, Weigher& weigher, LossStudy& study,
                  Audit& audit, Streams& streams, FlightRecorder* recorder);

  // At start-up.
  absl::Status Connect(bool trains, Watchdog& watchdog);

  // These four are for a training step. The first weighs this replica's loss.
  absl::Status Open(const Call& call);
  // After each loss. If all were guessing what to count, the first has shown
  // it. It also shows what terms that are weighed apart divide by.
  absl::Status Reweigh(const Call& call);
  absl::Status AwaitOthers(const Call& call);
  // Agrees on the weights that are not listed, and averages their gradients.
  absl::Status Close(const Call& call);

  // These two are for the last stage's rank, if it shares the loss with others.
  // The first agrees on the `outcome`'s metrics, and pools what evaluations
  // have shown of the loss.
  absl::Status PrepareSharing(const Call& call, CallOutcome& outcome);
  // Sums the `outcome` in place. The Plan does that over `data_parallel`.
  absl::Status ShareOverWrappers(const at::Tensor& outcome);

  bool is_ahead() const { return is_ahead_; }
  // Whether all replicas count the same thing.
  bool agree_on_basis() const { return forums_.empty() || agree_on_basis_; }

  void Clear();

 private:
  bool Shares(const Transport& group) const {
    return options_.share_over_wrappers ||
           &group == options_.data_parallel.get();
  }
  // In place, from any device.
  absl::Status Sum(Transport& group, const at::Tensor& tensor);
  // Unless it is `everywhere`, over the groups that share the loss.
  absl::Status Average(const at::Tensor& tensor, bool everywhere = true);
  absl::Status Meet(const Call& call, Ballot& ballot);
  absl::StatusOr<Ballot> Attend(const Call& call, bool waiting);
  Totals MeansIn(const Ballot& ballot) const;
  absl::Status WeighReplica(const Call& call, const Ballot& ballot);
  // For replicas whose outcomes have other keys.
  absl::Status UniteMetrics(const Call& call, CallOutcome& outcome);
  absl::Status CompareLosses(const Call& call, const Ballot& ballot);
  absl::Status AverageUnlisted(const Tensors& weights, bool compare_all);

  const ExecutorOptions& options_;
  const Agreement& agreement_;
  Account& account_;
  Weigher& weigher_;
  LossStudy& study_;
  Audit& audit_;
  Streams& streams_;
  LossVotes loss_votes_;
  Minutes minutes_;
  std::vector<std::shared_ptr<SharedGroup>> groups_;
  // One for each dimension of the grid of replicas.
  std::vector<Forum> forums_;
  int size_ = 1;
  // Otherwise they meet only at the close of the first step that reduces.
  bool meets_ = false;
  bool is_ahead_ = false;
  bool agree_on_basis_ = false;
  std::optional<uint64_t> unlisted_digest_;
  size_t reductions_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_REPLICA_MEETINGS_H_
