// What a receiver must know of a message before its tensors arrive.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_LAYOUT_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_LAYOUT_H_

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

struct TensorSpec {
  // Undefined for an undefined tensor.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  bool requires_grad = false;
  c10::SmallVector<int64_t, 5> sizes;
  std::string label;

  bool defined() const { return dtype != c10::ScalarType::Undefined; }
  friend bool operator==(const TensorSpec&, const TensorSpec&) = default;
};

using Layout = std::vector<TensorSpec>;

TensorSpec SpecOf(const at::Tensor& tensor);
// "Float[2, 8] with a gradient", or "undefined".
std::string ToString(const TensorSpec& spec);

// The first word is the number of words.
std::vector<int64_t> Encode(const Layout& layout);
// Returns DataLoss for words that Encode() did not write.
absl::StatusOr<Layout> Decode(absl::Span<const int64_t> words);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_LAYOUT_H_
