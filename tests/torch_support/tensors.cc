#include "tests/torch_support/tensors.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace pipeloom::test {

testing::AssertionResult Near(const at::Tensor& actual,
                              const at::Tensor& expected, double tolerance) {
  if (actual.defined() != expected.defined()) {
    return testing::AssertionFailure()
           << "only the " << (actual.defined() ? "actual" : "expected")
           << " tensor is defined";
  }
  if (!actual.defined()) return testing::AssertionSuccess();
  if (actual.sizes() != expected.sizes() ||
      actual.dtype() != expected.dtype()) {
    return testing::AssertionFailure()
           << "got " << actual.dtype() << c10::str(actual.sizes()) << ", not "
           << expected.dtype() << c10::str(expected.sizes());
  }
  if (actual.numel() == 0) return testing::AssertionSuccess();
  const auto widened = [](const at::Tensor& t) {
    return t.detach().cpu().to(at::kComplexDouble);
  };
  const auto difference =
      (widened(actual) - widened(expected)).abs().max().item<double>();
  if (difference <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "they differ by " << difference;
}

}  // namespace pipeloom::test
