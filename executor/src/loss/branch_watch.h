// Sees what a loss asks of a statistic, as in `if mask.any()` or
// `mean * mask.any()`, and which way it then goes.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_BRANCH_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_BRANCH_WATCH_H_

#include <cstdint>
#include <optional>
#include <utility>

#include "executor/src/loss/mask_roots.h"
#include "executor/src/loss/op_note.h"
#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

// Its digests are the same in every process.
struct Branch {
  // Of where among its questions the host has been told no, or 0.
  uint64_t answers = 0;
  // Of the operators that have led to the loss, and of its means' factors.
  uint64_t path = 0;
  // Each mask that it has asked about has met the rows. A sum that then stands
  // aside is one over nothing.
  bool is_by_own_masks = false;
};

// It serves an OpWatch, whose `notes` must outlive it.
class BranchWatch {
 public:
  explicit BranchWatch(const OpNotes& notes) : notes_(notes) {}

  // For any operator, which may tell the host whether something is 0 or empty.
  void SeeQuestion(const OperatorCall& op, const c10::IValue& output);
  // Before the loss function, only single numbers have a path.
  void Follow(const OperatorCall& op, const at::Tensor& result, bool in_loss);

  // See Branch::path.
  uint64_t PathOf(const at::Tensor& tensor) const {
    return FactsOf(tensor).path;
  }
  // It is empty if the host has asked nothing.
  std::optional<Branch> BranchOf(const at::Tensor& loss) const;
  // A bool for each of its terms that has met a statistic's yes or no: whether
  // that has made it 0.
  Tensors DropsIn(const at::Tensor& loss) const { return FactsOf(loss).drops; }
  // If the host has found a count to be short of a number, as in
  // `if mask.sum() < 10`: how much of that it is.
  double share_of_floor() const { return share_of_floor_; }

 private:
  struct Facts {
    uint64_t path = 0;
    // It is a statistic's yes or no.
    bool is_verdict = false;
    Tensors drops;
    // It compares this sum with that number.
    std::optional<std::pair<at::Tensor, double>> threshold;
  };

  const Facts& FactsOf(const at::Tensor& tensor) const {
    const Facts* facts = facts_.Find(tensor);
    return facts != nullptr ? *facts : blank_;
  }
  void FollowGates(const OperatorCall& op, const at::Tensor& result,
                   Facts& facts) const;

  const OpNotes& notes_;
  const Facts blank_ = {};
  ByTensor<Facts> facts_;
  MaskRoots roots_;
  uint64_t questions_ = 0;
  uint64_t answers_ = 0;
  double share_of_floor_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_BRANCH_WATCH_H_
