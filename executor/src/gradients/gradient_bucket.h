// The gradients of some weights, laid out for an all-reduce.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_GRADIENT_BUCKET_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_GRADIENT_BUCKET_H_

#include <c10/core/Device.h>

#include <string>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

inline constexpr int64_t kCopySample = 1024;

// Has `audit` fail with `complaint` if two copies of a weight have drifted
// further apart than rounding explains. Each is given as its CopySample().
at::Tensor CopySample(const at::Tensor& values);
absl::Status RequireEqualCopies(const at::Tensor& sample,
                                const at::Tensor& other, c10::ScalarType type,
                                std::string complaint, Audit& audit);

// Large gradients are reduced where they are; small ones are packed into one
// buffer for each dtype. The layout depends only on the weights, so every rank
// arrives at the same one whichever gradients it has.
class GradientBucket {
 public:
  // Frozen weights are left out. `ranks` take part. Samples of the `compared`
  // weights' values go along, to show that all hold the same.
  GradientBucket(const Account& account, const Tensors& weights,
                 Tensors compared, c10::Device device, int ranks,
                 bool sum_in_float32);

  // To be summed in place over the ranks.
  const Tensors& buffers() const { return buffers_; }

  // Makes the sums, times `scale`, the weights' gradients. A weight that had no
  // gradient on any rank still has none, and one that had only sparse ones has
  // a sparse one. Finding that out makes a rank without a dense one wait for
  // its device.
  void Unpack(double scale);
  // A weight that differs between the ranks is named before `complaint`.
  absl::Status Compare(const std::string& complaint, Audit& audit) const;

 private:
  const Account& account_;
  const int ranks_;
  Tensors weights_;
  // For each weight, its part of a buffer.
  Tensors sums_;
  Tensors buffers_;
  // How many of the buffers hold gradients.
  size_t num_summed_ = 0;
  // For each weight, the ranks with no gradient, and then those with a sparse
  // one.
  at::Tensor lacking_;
  Tensors compared_;
  Tensors samples_;
  at::Tensor sample_sums_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_GRADIENT_BUCKET_H_
