// Lets a loss that is only tried compute in float32. The rounding of 16 bits
// would hide an error of several per cent.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_WIDENING_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_WIDENING_H_

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// Meanwhile this thread's autocast casts to float32.
class Widening {
 public:
  // With `has_weights`, autocast is turned on for those of 16 bits. Otherwise
  // it may stay off, since it bars some of PyTorch's losses.
  Widening(const Tensors& outputs, bool has_weights);
  ~Widening();
  Widening(const Widening&) = delete;
  Widening& operator=(const Widening&) = delete;

  // Whether a loss of these `outputs` may round to 16 bits.
  static bool IsOfUse(const Tensors& outputs);
  static bool IsOn();
  // In float32 if it has 16 bits.
  static at::Tensor Of(const at::Tensor& tensor);

 private:
  const c10::DeviceType device_;
  const bool was_enabled_;
  const c10::ScalarType earlier_type_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_WIDENING_H_
