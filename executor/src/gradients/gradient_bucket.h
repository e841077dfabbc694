// The gradients of some weights, laid out for an all-reduce.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_GRADIENT_BUCKET_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_GRADIENT_BUCKET_H_

#include <c10/core/Device.h>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// Large gradients are reduced where they are; small ones are packed into one
// buffer for each dtype. The layout depends only on the weights, so every rank
// arrives at the same one whichever gradients it has.
class GradientBucket {
 public:
  // Frozen weights are left out.
  GradientBucket(const Tensors& weights, c10::Device device);

  // To be summed in place over the ranks.
  const Tensors& buffers() const { return buffers_; }

  // Makes the sums, times `scale`, the weights' gradients. A weight that had no
  // gradient on any rank still has none; finding that out makes a rank that
  // lacked one wait for its device.
  void Unpack(double scale);

 private:
  Tensors weights_;
  // For each weight, its part of a buffer.
  Tensors sums_;
  // The last counts, for each weight, the ranks that had a gradient.
  Tensors buffers_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_GRADIENT_BUCKET_H_
