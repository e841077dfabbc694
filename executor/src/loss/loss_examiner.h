// Holds a loss function's trials against the weights of its microbatches.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_EXAMINER_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_EXAMINER_H_

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/loss_trial.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// A bit for each Basis up to kSum.
using Bases = std::bitset<kCounted + 1>;

// Its errors ask for a reduction. Methods may throw what libtorch throws.
class LossExaminer {
 public:
  using Partner = LossTrial::Partner;
  // What one pair of an evaluation has shown.
  struct Refutation {
    Bases refuted;
    // Those of them that rounding may account for.
    Bases nearly;
    std::string why;
    // It was of two microbatches, and has shown something.
    bool is_of_a_pair = false;
  };

  LossExaminer(const LossFunction& function, Weigher& weigher,
               TermWeigher& terms, Account& account, Audit& audit)
      : weigher_(weigher),
        account_(account),
        audit_(audit),
        trial_(function, &terms) {}

  // Tries each recipe that is not plain once for each of its magnitudes, beside
  // made-up rows.
  bool IsSuspect(const LossCall& seen, const LossShape& shape,
                 const Call& call);
  // Whether a trial shows a mean over the rows, of which the `shape` says
  // nothing.
  bool AveragesRows(const LossCall& seen, LossShape shape, const Call& call);
  // Whether it stays as it is with every row twice.
  bool IsMean(const LossCall& seen, const Call& call);
  // Sets kind(), unless the loss shows nothing.
  absl::Status TryAlone(const LossCall& seen, const Call& call);
  std::optional<LossShape::Kind> kind() const { return kind_; }
  // For a loss that is not finite, such as a mean that divides by 0.
  absl::Status TryEmpty(const LossCall& seen, const Call& call);
  // For one that weighs nothing, and so must give its outputs no gradient.
  absl::Status TryIdle(const LossCall& seen);
  absl::StatusOr<TrialResult> Try(const LossCall& seen, Partner partner,
                                  const Call& call);
  // Under the weigher's basis. It does not wait for the device.
  absl::Status Judge(const TrialResult& result);
  // Both of those.
  absl::Status TryBeside(const LossCall& seen, Partner partner,
                         const Call& call);
  // Refuses a function that has changed its mind about the previous microbatch.
  absl::Status TryAgain();
  absl::StatusOr<Refutation> Refute(const LossCall& seen, Partner partner,
                                    const Call& call);
  void EndCall() { trial_.EndCall(); }

 private:
  absl::Status RequireIdle(const TrialLoss& loss, const at::Tensor& is_empty);
  at::Tensor WeightsOf(const TrialResult& result, Basis basis) const;

  Weigher& weigher_;
  Account& account_;
  Audit& audit_;
  LossTrial trial_;
  std::optional<LossShape::Kind> kind_;
  // By a recipe's magnitudes.
  absl::flat_hash_map<uint64_t, bool> suspects_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_EXAMINER_H_
