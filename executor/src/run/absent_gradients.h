// Under static shapes a gradient that does not exist still travels, as a
// filler, and its receiver must learn that it is one.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_ABSENT_GRADIENTS_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_ABSENT_GRADIENTS_H_

#include "executor/src/run/layout.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// That of the gradients that go back for a message.
Layout GradientLayout(const Layout& activations);

// Zeros behind a NaN that no arithmetic produces.
at::Tensor MakeFiller(const TensorSpec& spec, c10::Device device);
// Waits for the device, unless `tensor` is on the CPU.
bool IsFiller(const at::Tensor& tensor);

// To go from host to host: a byte for each tensor, which is 0 if it is
// undefined.
at::Tensor PresenceOf(const Tensors& tensors);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_ABSENT_GRADIENTS_H_
