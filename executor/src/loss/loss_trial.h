// Tries a loss function on two microbatches at once, where its graph leaves in
// doubt how it would weigh them.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <utility>

#include "absl/status/statusor.h"
#include "executor/src/loss/loss_call.h"
#include "executor/src/loss/op_watch.h"
#include "executor/src/loss/term_weigher.h"
#include "executor/src/loss/trial_result.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/stage.h"

namespace pipeloom::internal {

// A loss of 16 bits is tried in float32, if it can be. One with products or
// kernels of its own is far slower so, and is widened only in the first call
// with trials, the second, the fourth and so on.
class LossTrial {
 public:
  // What goes before the running forward's microbatch.
  enum class Partner {
    kItself,
    // Its outputs, moved, with another microbatch's targets.
    kMadeUp,
    // The one last tried. Without one, the call's first takes itself, and any
    // other a made-up one.
    kPrevious,
  };

  // While `terms` are on, the loss is taken as their mean over rows.
  explicit LossTrial(const LossFunction& function, TermWeigher* terms = nullptr)
      : function_(function), terms_(terms) {}

  bool has_terms() const { return terms_ != nullptr && terms_->is_on(); }
  // As a trial would give it. It waits for the device.
  double ValueOf(const LossCall& seen) const;

  // A loss that the stage has reduced shows nothing in a trial, and nor does a
  // random one. `watch` has seen the function give `loss` for `outputs`.
  static bool IsPossible(const at::Tensor& loss, const Tensors& outputs,
                         const OpWatch& watch);

  // The function is called on the outputs that were `seen` alone, and behind
  // the partner's. A made-up one has a neighbour's targets, or else `other`'s.
  absl::StatusOr<TrialResult> Run(const LossCall& seen, Partner partner,
                                  const Call& call,
                                  std::optional<int> other = std::nullopt);
  absl::StatusOr<TrialLoss> Alone(const LossCall& seen) const;
  // Fails if the function has taken another path in `result` than was `seen`,
  // and there gives another value for the same outputs.
  absl::Status CheckIsFaithful(const TrialResult& result,
                               const LossCall& seen) const;
  struct Repeat {
    // The earlier and the later, in float64.
    at::Tensor values;
    // It has taken other numbers from the host, or other operators.
    bool has_other_recipe;
  };
  // Calls the function again on the piece last tried, if there is one.
  absl::StatusOr<Repeat> RepeatPrevious() const;
  void EndCall();

 private:
  struct Piece {
    int microbatch;
    Tensors outputs;
    Batch batch;
    bool is_wide = false;
    TrialLoss alone;
  };

  bool Widens(const LossCall& seen, bool training);
  absl::StatusOr<TrialResult> Run(const Tensors& outputs, Partner partner,
                                  bool is_wide, const Call& call, int other);
  Piece Own(const Tensors& outputs, bool is_wide) const;
  Piece MakeUp(Piece own, const Call& call, int other) const;
  // Of `second`, behind `first` unless that is null.
  TrialLoss LossOf(const Piece* first, Piece second) const;

  const LossFunction& function_;
  TermWeigher* terms_;
  std::optional<Piece> previous_;
  // Outlines of losses that have failed no assertion beside such a partner.
  // Their later trials spare the host a wait.
  std::set<std::pair<uint64_t, Partner>> harmless_;
  // By whether the call trains.
  std::array<bool, 2> fails_widened_ = {};
  // An evaluation has no graph to tell.
  bool is_heavy_ = true;
  uint64_t call_ = 1;
  bool has_run_ = false;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_LOSS_TRIAL_H_
