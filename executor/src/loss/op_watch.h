// Follows the operators that a forward calls, for what its autograd graph
// cannot show: how an evaluation reduces its loss, statistics that have no
// gradient, and what the host has made of the data.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_OP_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_OP_WATCH_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "executor/src/loss/branch_watch.h"
#include "executor/src/loss/division_watch.h"
#include "executor/src/loss/host_factors.h"
#include "executor/src/loss/loss_graph.h"
#include "executor/src/loss/mask_recipe.h"
#include "executor/src/loss/op_note.h"
#include "executor/src/loss/term_watch.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/operators/operator_tap.h"

namespace pipeloom::internal {

// It sees this thread's operators until Stop(), or until it is destroyed.
class OpWatch {
 public:
  // A statistic that the host has read.
  struct Item {
    at::Tensor tensor;
    double number;
    // A digest of how it was made. No other of the call's has it, and it stays
    // the same where a branch leaves others out.
    uint64_t key;
    // The stage has read it, where two that are made alike may swap keys.
    bool is_of_stage;
  };

  // `rows` are the microbatch's, and `state` is the previous one's State().
  // `shared` is for Factors.
  OpWatch(bool constant_factors, double rows,
          absl::Span<const WeakTensor> state = {}, Tensors shared = {});

  // See ExecutorOptions::vouch_for_factor, which must outlive it.
  void AskAboutFactors(const std::function<bool()>& vouch) {
    factors_.Ask(vouch);
  }
  // The loss function's operators follow.
  void BeginLoss() { in_loss_ = true; }
  // Also follows what becomes of a microbatch's tensors. The arguments are
  // MaskWatch's.
  void WatchMasks(const Batch& batch, const Batch& other, double rows,
                  bool training) {
    masks_.emplace(batch, other, rows, training);
  }
  // After that, it can follow the loss's terms too.
  void WatchTerms(bool training) { terms_.emplace(masks_.value(), training); }
  void Stop() { tap_.reset(); }

  // The rest are for after Stop(). This is empty unless `loss` is plainly a
  // sum, or a sum of means.
  std::optional<LossShape> ShapeOf(const at::Tensor& loss) const;
  // There are none without WatchTerms().
  std::vector<Term> TermsOf(const at::Tensor& loss) const {
    return terms_ ? terms_->TermsOf(loss) : std::vector<Term>();
  }
  Recipe RecipeOf(const at::Tensor& loss) const { return notes_[loss].recipe; }
  Division DivisionOf(const at::Tensor& loss) const {
    return notes_[loss].division;
  }
  // Those without a graph that have gone back into its rows.
  Tensors StatisticsIn(const at::Tensor& loss) const {
    return notes_[loss].spread;
  }
  // Whether it takes rows of a table that it also writes some rows of.
  bool KeepsTable(const at::Tensor& loss) const;
  // Whether it is scaled by a number of the host's that is not known to be a
  // constant, even one that has become a tensor on the way.
  bool HasUnprovenFactor(const at::Tensor& loss) const {
    return notes_[loss].has_unproven_factor;
  }
  Twists TwistsIn(const at::Tensor& loss) const { return notes_[loss].twists; }
  // Whether `loss` is a number among the stage's `outputs`, or may be made of
  // one.
  bool TakesNumber(const at::Tensor& loss, const Tensors& outputs) const;
  const std::vector<Item>& items() const { return items_; }
  bool IsSum(const at::Tensor& number) const { return notes_.IsSum(number); }
  // Whether the stage has made it of weights alone.
  bool IsConstantOfStage(const at::Tensor& number) const {
    return notes_[number].is_of_weights && notes_[number].recipe.digest == 0;
  }
  // Whether its operators have made the `number`, and not the host.
  bool HasMade(const at::Tensor& number) const {
    const Note* note = Find(number);
    return note != nullptr && (note->is_statistic || note->origin);
  }
  // Whether the host has looked at anything but means.
  bool may_have_guard() const { return may_have_guard_; }
  const std::optional<MaskWatch>& masks() const { return masks_; }
  // The tensors by which this microbatch may act on the next.
  std::vector<WeakTensor> State() const;
  Factors factors() const { return factors_.factors(); }
  const BranchWatch& branches() const { return branches_; }
  // How often an operator has divided by a single statistic.
  int num_divisions() const { return num_divisions_; }
  // Whether an operator has given 16 bits.
  bool has_rounded() const { return has_rounded_; }
  // The latest node at which rows may have acted on each other, in a way that
  // the graph does not show.
  std::optional<uint64_t> last_statistic() const { return last_statistic_; }
  // The latest that took rows as they fall on either side of a statistic. No
  // trial can vouch for that, since a pair may well fall as its parts do.
  std::optional<uint64_t> last_ranking() const { return last_ranking_; }
  // The latest node before which the host read data, if rows with a graph have
  // taken a number from it since.
  std::optional<uint64_t> last_echo() const { return last_echo_; }

 private:
  friend class OperatorTap<OpWatch>;
  using Op = OperatorCall;
  using Note = OpNote;

  static bool LooksInto(const Op& op);
  void Expect(const Op& op) {
    if (terms_) terms_->Expect(op);
  }
  void See(const Op& op, const std::vector<c10::IValue>& outputs);

  const Note* Find(const at::Tensor& tensor) const {
    return notes_.Find(tensor);
  }
  void Record(const Op& op, const at::Tensor& result);
  // In a trial, the outputs look like weights too.
  bool IsOfWeights(const at::Tensor& tensor) const;
  void ShowTerms(const Op& op, const at::Tensor& result, const Note& note);
  void FollowStatistic(const Op& op, const at::Tensor& result,
                       Note& note) const;
  at::Tensor CountBelow(const Op& op, const at::Tensor& result) const;
  void FollowTable(const Op& op, Note& note);
  void RecordRead(const Op& op, const std::vector<c10::IValue>& outputs);
  void Inherit(const Op& op, const at::Tensor& result, Note& note);
  std::optional<LossShape> Reduce(const Op& op) const;
  NumberOperands OperandsOf(const Op& op) const;

  const double rows_;
  OpNotes notes_;
  HostFactors factors_;
  DivisionWatch divisions_{notes_};
  BranchWatch branches_{notes_};
  std::optional<OperatorTap<OpWatch>> tap_;
  std::optional<MaskWatch> masks_;
  std::optional<TermWatch> terms_;
  bool in_loss_ = false;
  bool has_rounded_ = false;
  bool may_have_guard_ = false;
  int num_divisions_ = 0;
  std::optional<uint64_t> last_statistic_;
  std::optional<uint64_t> last_ranking_;
  // The node before which the host last read a statistic, or whole rows.
  std::optional<uint64_t> last_read_;
  std::optional<uint64_t> last_echo_;
  std::vector<Item> items_;
  Tensors written_tables_;
  // The tensors of no dimensions that the loss function has used.
  std::vector<WeakTensor> numbers_taken_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_OP_WATCH_H_
