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

// Whether it is of a Python subclass of Tensor.
inline bool IsSubclass(const at::Tensor& tensor) {
  return tensor.defined() && tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// A compiler's stand-ins have no sizes to ask for.
inline bool HasPlainMemory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_meta() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

inline bool Aliases(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() && a.has_storage() && b.has_storage() &&
         a.is_alias_of(b);
}

// It grows with each write.
inline int64_t VersionOf(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

inline int64_t VersionsOf(const Tensors& tensors) {
  int64_t sum = 0;
  for (const at::Tensor& tensor : tensors) sum += VersionOf(tensor);
  return sum;
}

// Empty, or for each tensor what RowGuard knows of the batch's rows in it.
using RowMarks = c10::SmallVector<int, 4>;

struct TensorSpec {
  // Undefined for an undefined tensor.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  bool requires_grad = false;
  c10::SmallVector<int64_t, 5> sizes;
  std::string label;
  // The dimensions as they lie in memory, outermost first, or none if that is
  // their own order. The tensor travels so permuted.
  c10::SmallVector<int64_t, 5> order;
  // One of RowMarks.
  int row_mark = 0;

  bool defined() const { return dtype != c10::ScalarType::Undefined; }
  friend bool operator==(const TensorSpec&, const TensorSpec&) = default;
};

using Layout = std::vector<TensorSpec>;

// Leaves `order` empty.
TensorSpec SpecOf(const at::Tensor& tensor);
c10::SmallVector<int64_t, 5> MemoryOrder(const at::Tensor& tensor);
// The sizes of the contiguous tensor that travels.
c10::SmallVector<int64_t, 5> SizesInMemory(const TensorSpec& spec);
// A view of that tensor with the sender's sizes and strides.
at::Tensor AsSent(at::Tensor received, const TensorSpec& spec);
// "Float[2, 8] with a gradient", or "undefined".
std::string ToString(const TensorSpec& spec);

// The first word is the number of words.
std::vector<int64_t> Encode(const Layout& layout);
// Returns DataLoss for words that Encode() did not write.
absl::StatusOr<Layout> Decode(absl::Span<const int64_t> words);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_LAYOUT_H_
