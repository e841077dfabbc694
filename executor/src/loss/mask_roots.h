// Tells whether the masks that the host has asked about are those that the
// loss's rows meet, as in `x[mask].sum() if mask.any() else 0`.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_MASK_ROOTS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_MASK_ROOTS_H_

#include <cstddef>
#include <set>
#include <utility>

#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

class MaskRoots {
 public:
  void Follow(const OperatorCall& op, const at::Tensor& result);
  void Ask(const at::Tensor& tensor);
  bool AreAllApplied() const;

 private:
  // The memory of the tensor that a mask is made of, and a digest of the
  // comparison that has made it, or 0.
  using Root = std::pair<const void*, size_t>;

  // It has no memory unless `tensor` is made of a mask or of integers alone.
  Root RootOf(const at::Tensor& tensor) const;

  ByTensor<Root> roots_;
  std::set<Root> asked_;
  std::set<Root> applied_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_MASK_ROOTS_H_
