#include "executor/src/run/layout.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace pipeloom::internal {

TensorSpec SpecOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.scalar_type(), tensor.requires_grad(),
          c10::SmallVector<int64_t, 5>(tensor.sizes().begin(),
                                       tensor.sizes().end())};
}

c10::SmallVector<int64_t, 5> MemoryOrder(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_contiguous() ||
      std::ranges::count(tensor.strides(), 0) > 0) {
    return {};
  }
  c10::SmallVector<int64_t, 5> order;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) order.push_back(dim);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t dim) { return tensor.stride(dim); });
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

c10::SmallVector<int64_t, 5> SizesInMemory(const TensorSpec& spec) {
  c10::SmallVector<int64_t, 5> sizes = spec.sizes;
  for (size_t i = 0; i < spec.order.size(); ++i)
    sizes[i] = spec.sizes[spec.order[i]];
  return sizes;
}

at::Tensor AsSent(at::Tensor received, const TensorSpec& spec) {
  if (spec.order.empty()) return received;
  std::vector<int64_t> inverse(spec.order.size());
  for (size_t i = 0; i < inverse.size(); ++i)
    inverse[spec.order[i]] = static_cast<int64_t>(i);
  return received.permute(inverse).detach();
}

std::string ToString(const TensorSpec& spec) {
  if (!spec.defined()) return "undefined";
  return absl::StrCat(c10::toString(spec.dtype), "[",
                      absl::StrJoin(spec.sizes, ", "), "]",
                      spec.requires_grad ? " with a gradient" : "",
                      spec.label.empty() ? "" : " labelled ", spec.label);
}

// Each tensor is its dtype, its flags, its number of dimensions, its label's
// length, its sizes, its order if it has one, and its label. The flags are 1 if
// it needs a gradient, and 2 if it has an order, plus 4 times its row mark.
std::vector<int64_t> Encode(const Layout& layout) {
  std::vector<int64_t> words = {0};
  for (const TensorSpec& spec : layout) {
    words.insert(words.end(),
                 {static_cast<int64_t>(spec.dtype),
                  (spec.requires_grad ? 1 : 0) + (spec.order.empty() ? 0 : 2) +
                      4 * spec.row_mark,
                  std::ssize(spec.sizes), std::ssize(spec.label)});
    words.insert(words.end(), spec.sizes.begin(), spec.sizes.end());
    words.insert(words.end(), spec.order.begin(), spec.order.end());
    const size_t label = words.size();
    words.resize(label + (spec.label.size() + 7) / 8);
    std::memcpy(words.data() + label, spec.label.data(), spec.label.size());
  }
  words[0] = static_cast<int64_t>(words.size());
  return words;
}

absl::StatusOr<Layout> Decode(absl::Span<const int64_t> words) {
  const auto garbled = [] {
    return absl::DataLossError(
        "the peer sent something other than this message's shapes");
  };
  if (words.empty() || words[0] < 1 || words[0] > words.size())
    return garbled();
  Layout layout;
  for (words = words.subspan(1, words[0] - 1); !words.empty();) {
    if (words.size() < 4 || words[0] < 0 ||
        words[0] > static_cast<int64_t>(c10::ScalarType::Undefined) ||
        words[2] < 0 || words[2] > words.size() || words[3] < 0) {
      return garbled();
    }
    const size_t ordered = (words[1] & 2) != 0 ? words[2] : 0;
    const size_t label = 4 + words[2] + ordered;
    if (label > words.size() || words[3] > 8 * (words.size() - label))
      return garbled();
    const absl::Span<const int64_t> sizes = words.subspan(4, words[2]);
    const absl::Span<const int64_t> order =
        words.subspan(4 + words[2], ordered);
    if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }) ||
        std::ranges::any_of(order,
                            [&](size_t dim) { return dim >= ordered; })) {
      return garbled();
    }
    layout.push_back(
        {static_cast<c10::ScalarType>(words[0]), (words[1] & 1) != 0,
         c10::SmallVector<int64_t, 5>(sizes.begin(), sizes.end()),
         std::string(reinterpret_cast<const char*>(order.end()), words[3]),
         c10::SmallVector<int64_t, 5>(order.begin(), order.end()),
         static_cast<int>(words[1] / 4)});
    words.remove_prefix(label + (words[3] + 7) / 8);
  }
  return layout;
}

}  // namespace pipeloom::internal
