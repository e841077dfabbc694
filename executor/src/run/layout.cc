#include "executor/src/run/layout.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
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

std::string ToString(const TensorSpec& spec) {
  if (!spec.defined()) return "undefined";
  return absl::StrCat(c10::toString(spec.dtype), "[",
                      absl::StrJoin(spec.sizes, ", "), "]",
                      spec.requires_grad ? " with a gradient" : "",
                      spec.label.empty() ? "" : " labelled ", spec.label);
}

// Each tensor is its dtype, whether it needs a gradient, its number of
// dimensions, its label's length, its sizes and its label.
std::vector<int64_t> Encode(const Layout& layout) {
  std::vector<int64_t> words = {0};
  for (const TensorSpec& spec : layout) {
    words.insert(words.end(),
                 {static_cast<int64_t>(spec.dtype), spec.requires_grad,
                  std::ssize(spec.sizes), std::ssize(spec.label)});
    words.insert(words.end(), spec.sizes.begin(), spec.sizes.end());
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
        words[2] < 0 || words[2] > words.size() - 4 || words[3] < 0 ||
        words[3] > 8 * (words.size() - 4 - words[2])) {
      return garbled();
    }
    const absl::Span<const int64_t> sizes = words.subspan(4, words[2]);
    if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }))
      return garbled();
    layout.push_back(
        {static_cast<c10::ScalarType>(words[0]), words[1] != 0,
         c10::SmallVector<int64_t, 5>(sizes.begin(), sizes.end()),
         std::string(reinterpret_cast<const char*>(sizes.end()), words[3])});
    words.remove_prefix(4 + sizes.size() + (words[3] + 7) / 8);
  }
  return layout;
}

}  // namespace pipeloom::internal
