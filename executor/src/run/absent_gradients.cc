#include "executor/src/run/absent_gradients.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace pipeloom::internal {
namespace {

// Repeated, this is a NaN in every floating type of 16 bits or more.
constexpr uint16_t kMark = 0xfff5;
constexpr size_t kMarkBytes = 8;

at::Tensor MarkOf(const at::Tensor& tensor) {
  return tensor.view(-1).view(at::kByte).slice(
      0, 0, static_cast<int64_t>(std::min(kMarkBytes, tensor.nbytes()) & ~1U));
}

}  // namespace

Layout GradientLayout(const Layout& activations) {
  Layout layout(activations.size());
  for (size_t i = 0; i < layout.size(); ++i) {
    const TensorSpec& spec = activations[i];
    if (spec.requires_grad)
      layout[i] = {
          .dtype = spec.dtype, .sizes = spec.sizes, .order = spec.order};
  }
  return layout;
}

at::Tensor MakeFiller(const TensorSpec& spec, c10::Device device) {
  at::Tensor filler =
      at::zeros(SizesInMemory(spec), at::dtype(spec.dtype).device(device));
  if (filler.nbytes() >= sizeof kMark)
    MarkOf(filler).view(at::kShort).fill_(static_cast<int16_t>(kMark));
  return AsSent(std::move(filler), spec);
}

bool IsFiller(const at::Tensor& tensor) {
  const size_t count = std::min(kMarkBytes, tensor.nbytes()) / sizeof kMark;
  if (count == 0) return false;
  const at::Tensor start = tensor.is_cpu() ? tensor : MarkOf(tensor).cpu();
  const uint16_t marks[] = {kMark, kMark, kMark, kMark};
  return std::memcmp(start.const_data_ptr(), marks, count * sizeof kMark) == 0;
}

at::Tensor PresenceOf(const Tensors& tensors) {
  at::Tensor presence = at::empty({std::ssize(tensors)}, at::kByte);
  std::ranges::transform(tensors, presence.mutable_data_ptr<uint8_t>(),
                         [](const at::Tensor& each) { return each.defined(); });
  return presence;
}

}  // namespace pipeloom::internal
