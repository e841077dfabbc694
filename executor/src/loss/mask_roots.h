// Tells whether the masks that the host has asked about are those that the
// loss's rows meet, as in `x[mask].sum() if mask.any() else 0`.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_MASK_ROOTS_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_MASK_ROOTS_H_

#include <set>

#include "executor/src/operators/by_tensor.h"
#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

// It knows a mask by the memory of the tensor that it is made of.
class MaskRoots {
 public:
  void Follow(const OperatorCall& op, const at::Tensor& result);
  void Ask(const at::Tensor& tensor);
  bool AreAllApplied() const;

 private:
  // Null for what is not made of a mask or of integers alone.
  const void* RootOf(const at::Tensor& tensor) const;

  ByTensor<const void*> roots_;
  std::set<const void*> asked_;
  std::set<const void*> applied_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_MASK_ROOTS_H_
