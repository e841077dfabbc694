// Learns how a loss function reduces its rows, for Reduction::kAuto.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_STUDY_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_STUDY_H_

#include <bitset>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/loss_trial.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// What one call of the loss function took, gave and did.
struct LossCall {
  int microbatch;
  const at::Tensor& loss;
  const Tensors& outputs;
  FirstNodes first_nodes;
  // Those of the backwards that it ran by itself.
  Account::Reaches reaches;
};

// A bit for each Basis up to kSum.
using Bases = std::bitset<kCounted + 1>;

// The first training loss shows the weigher what to count, and every later one
// is held against that. Where its graph leaves a doubt, or an evaluation comes
// first and has none, the function is tried on pairs of microbatches. An
// evaluation whose loss cannot be tried records a graph after all. Methods may
// throw what libtorch throws.
class LossStudy {
 public:
  LossStudy(const ExecutorOptions& options, int num_microbatches,
            int num_replicas, Weigher& weigher, Account& account, Audit& audit);

  // Whether the last stage's forward of an evaluation is to record its graph.
  bool NeedsGraph(int microbatch, const Call& call) const;
  absl::Status Observe(const LossCall& seen, const Call& call);
  // After a call's last loss.
  absl::Status Verify(const Call& call);

  // The loss's divisor for each thing counted, if replicas must compare it.
  std::optional<double> ratio() const { return ratio_; }
  // The bases that evaluations have refuted, here or on another replica.
  Bases ruled_out() const { return ruled_out_; }
  absl::Status RuleOut(Bases bases, const std::string& why);

 private:
  double count(Basis basis, int microbatch) const {
    return weigher_.count(basis, microbatch);
  }
  absl::Status ObserveTraining(const LossCall& seen, const Call& call);
  absl::Status ObserveEvaluation(const LossCall& seen, const Call& call);
  absl::Status ReadEvaluation(const LossCall& seen, const Call& call);
  // Empty if the microbatch shows nothing.
  absl::StatusOr<std::optional<LossShape>> Read(const LossCall& seen,
                                                const Call& call, bool can_try);
  // Whether the bases that are left would weigh this evaluation alike.
  bool BasesAgree(const Call& call) const;
  // Whether the shape's numbers could mean something else than it says.
  Doubt DoubtOfNumbers(const LossShape& shape, int microbatch,
                       const Tensors& outputs) const;
  // What the shape counts, and whether it divides by that very count.
  std::pair<Basis, bool> BasisOf(const LossShape& shape, int microbatch,
                                 const Call& call) const;
  absl::StatusOr<TrialResult> Try(const LossCall& seen);
  // Sets `tried_kind_`, unless the loss shows nothing.
  absl::Status TryAlone(const LossCall& seen);
  absl::Status TryWithPrevious(const LossCall& seen);
  absl::Status CompareDivisors();

  const ExecutorOptions& options_;
  const int num_replicas_;
  Weigher& weigher_;
  Account& account_;
  Audit& audit_;

  LossTrial trial_;
  // What a trial has shown, and whether it did so in this step.
  std::optional<LossShape::Kind> tried_kind_;
  bool was_tried_in_this_step_ = false;
  Bases ruled_out_;
  bool has_evaluated_a_pair_ = false;
  // An evaluation's loss could not be tried, and one's graph has been read.
  bool needs_graph_ = false;
  bool has_read_an_evaluation_ = false;
  // By microbatch, in this step.
  std::vector<std::vector<MeanTerm>> observed_;
  std::optional<double> ratio_;
};

// The error for a loss whose reduction cannot be told, for the reason `why`.
absl::Status AskForReduction(const std::string& why);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_STUDY_H_
