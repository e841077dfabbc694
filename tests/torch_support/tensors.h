// Comparisons of tensors.

#ifndef PIPELOOM_TESTS_TORCH_SUPPORT_TENSORS_H_
#define PIPELOOM_TESTS_TORCH_SUPPORT_TENSORS_H_

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

namespace pipeloom::test {

// Succeeds if both are undefined, or if they have one shape and dtype and
// differ nowhere by more than `tolerance`. They may be on different devices.
testing::AssertionResult Near(const at::Tensor& actual,
                              const at::Tensor& expected,
                              double tolerance = 1e-10);

}  // namespace pipeloom::test

#endif  // PIPELOOM_TESTS_TORCH_SUPPORT_TENSORS_H_
