// Learns how a loss function reduces its rows, for Reduction::kAuto.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_STUDY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_STUDY_H_

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/divisors.h"
#include "executor/src/loss/guard_check.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/loss_examiner.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/op_watch.h"
#include "executor/src/loss/replica_evidence.h"
#include "executor/src/loss/term_weigher.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// The first training loss shows the weigher what to count, and every later one
// is held against that. An evaluation has no graph, and is read from its
// operators. Where either leaves a doubt, the function is tried on pairs of
// microbatches. Methods may throw what libtorch throws.
class LossStudy {
 public:
  LossStudy(const ExecutorOptions& options, int num_microbatches,
            int num_replicas, Weigher& weigher, Account& account, Audit& audit,
            c10::Device device);

  bool Watches() const;
  // Starts `watch`, unless it runs already.
  void Watch(std::optional<OpWatch>& watch, int microbatch,
             const Call& call) const;
  // Whether that should come before the last stage, and not only its loss.
  bool WatchesStage(const Call& call) const {
    return Watches() && (weigher_.is_guess() || stage_has_a_part_ ||
                         (!call.training && stage_gives_a_number_));
  }
  absl::Status Observe(const LossCall& seen, const Call& call);
  absl::Status EndEvaluation(const Call& call);

  TermWeigher& terms() { return terms_; }
  std::optional<double> ratio() const { return divisors_.ratio(); }
  ReplicaEvidence& evidence(const Call& call) {
    return evidence_[call.training ? 1 : 0];
  }
  // The bases that evaluations have refuted, here or on another replica.
  Bases ruled_out() const { return ruled_out_; }
  absl::Status RuleOut(Bases bases, const std::string& why);

 private:
  using Partner = LossExaminer::Partner;
  // What all of a step's microbatches should have in common.
  struct Form {
    uint64_t digest;
    std::vector<double> scales;
  };

  double count(Basis basis, int microbatch) const {
    return weigher_.count(basis, microbatch);
  }
  absl::Status ObserveTraining(const LossCall& seen, const Call& call);
  absl::Status ObserveEvaluation(const LossCall& seen, const Call& call);
  // The same where the loss's terms are weighed apart.
  absl::Status ObserveTerms(const LossCall& seen,
                            const std::optional<LossShape>& shape, bool can_try,
                            const Call& call);
  bool DoubtsNumbers(LossShape shape, const LossCall& seen) const;
  // Whether an evaluation plainly reduces otherwise than training does.
  bool IsAnotherLoss(const LossShape& shape) const;
  // Sees to an evaluation's loss that has taken another path than its first.
  absl::Status CheckBranch(const LossCall& seen,
                           const std::optional<LossShape>& shape, bool can_try,
                           const Call& call);
  // Returns whether the operators have shown all that there is to know.
  absl::StatusOr<bool> ReadEvaluation(const LossCall& seen,
                                      std::optional<LossShape> shape,
                                      bool can_try, const Call& call);
  absl::Status RuleOutByTrial(const LossCall& seen, Partner partner,
                              const Call& call);
  // Takes over a cross entropy's way of counting or the loss's mask, and
  // returns whether the microbatch has anything to count.
  bool Recount(const LossCall& seen, const LossShape& shape, const Call& call);
  // For a first loss that has stood aside, as after `if mask.any()`. Replicas
  // will pool their counts before any mean has shown its mask.
  void LearnTestedMask(const LossCall& seen, const Call& call);
  // Whether the bases that are left would weigh this evaluation alike.
  bool BasesAgree(const Call& call) const;
  // Raises the shape's doubt, and fails if no trial could lift it.
  absl::Status Suspect(const LossCall& seen, LossShape& shape, bool can_try,
                       const Call& call);
  // Since the step's first loss.
  bool HasChanged(const LossCall& seen, const LossShape& shape, bool can_try);
  // For a loss that cannot be tried.
  absl::Status CheckWeights(const LossShape& shape, const Call& call);
  absl::Status CheckDivision(const LossCall& seen, const Call& call);
  void KeepForReplicas(const LossCall& seen, const Call& call);
  absl::Status EndCall(const Call& call);

  const ExecutorOptions& options_;
  const int num_replicas_;
  // There are several microbatches or replicas to weigh.
  const bool has_peers_;
  Weigher& weigher_;
  Audit& audit_;
  const c10::Device device_;

  TermWeigher terms_;
  LossExaminer examiner_;
  Divisors divisors_;
  GuardCheck guards_;
  std::array<ReplicaEvidence, 2> evidence_;
  Bases ruled_out_;
  bool has_evaluated_a_pair_ = false;
  Twists trained_twists_;
  size_t most_trained_terms_ = 1;
  bool stage_gives_a_number_ = false;
  bool stage_has_a_part_ = false;
  // The latest loss is of such a number, and the watch began after the stage.
  bool has_missed_stage_ = false;
  // The latest training loss is a cross entropy's own mean.
  bool counts_labels_ = false;
  // One has divided by something of the data that may fit the weights by
  // chance.
  bool fits_by_chance_ = false;
  // Only a trial has shown that it goes by the rows, as a loop over them does
  // whose terms have divisors of their own.
  bool is_of_rows_ = false;
  // A term of the first has fitted its count only by the number.
  bool has_unknown_count_ = false;
  // Of the latest loss.
  Shown shown_ = Shown::kAll;
  // Of the latest in training that was one mean.
  std::optional<uint64_t> outline_of_one_mean_;

  // The rest is of one call.
  int losses_seen_ = 0;
  std::optional<Form> first_form_;
  Tensors first_weights_;
  std::vector<WeakTensor> state_;
  bool has_read_one_ = false;
  // Only trials tie the later losses to that one.
  bool has_left_one_unread_ = false;
  // What reads as an evaluation's sum has proved a mean.
  bool sums_means_ = false;
  // The latest training loss was 0 by a branch.
  bool has_stood_aside_ = false;
  bool has_learnt_mask_ = false;
  bool tries_this_step_ = false;
  bool may_keep_state_ = false;
  // A loss before any training could be neither read nor tried.
  bool is_unread_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_STUDY_H_
