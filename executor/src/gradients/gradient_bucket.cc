#include "executor/src/gradients/gradient_bucket.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <vector>

namespace pipeloom::internal {
namespace {

// From this size on, an all-reduce of its own costs less than two copies.
constexpr int64_t kLargeElements = 1 << 18;

at::Tensor DenseGradient(const at::Tensor& weight, c10::Device device) {
  const at::Tensor& gradient = weight.grad();
  if (!gradient.defined())
    return at::zeros(weight.sizes(),
                     at::dtype(weight.scalar_type()).device(device));
  return (gradient.is_sparse() ? gradient.to_dense() : gradient)
      .to(device)
      .contiguous();
}

}  // namespace

GradientBucket::GradientBucket(const Tensors& weights, c10::Device device) {
  std::ranges::copy_if(weights, std::back_inserter(weights_),
                       [](const at::Tensor& w) { return w.requires_grad(); });
  if (weights_.empty()) return;
  const at::Tensor present = at::ones({static_cast<int64_t>(weights_.size())},
                                      at::dtype(at::kFloat).device(device));
  std::map<c10::ScalarType, std::vector<int>> small;
  for (int index = 0; index < weights_.size(); ++index) {
    if (!weights_[index].grad().defined()) present[index].zero_();
    const at::Tensor& gradient =
        sums_.emplace_back(DenseGradient(weights_[index], device));
    if (gradient.numel() >= kLargeElements) {
      buffers_.push_back(gradient);
    } else {
      small[gradient.scalar_type()].push_back(index);
    }
  }
  for (const auto& [dtype, members] : small) {
    Tensors flat;
    for (int index : members) flat.push_back(sums_[index].view(-1));
    const at::Tensor& buffer = buffers_.emplace_back(at::cat(flat));
    int64_t offset = 0;
    for (int index : members) {
      sums_[index] =
          buffer.narrow(0, offset, sums_[index].numel()).view_as(sums_[index]);
      offset += sums_[index].numel();
    }
  }
  buffers_.push_back(present);
}

void GradientBucket::Unpack(double scale) {
  for (int index = 0; scale != 1.0 && index + 1 < buffers_.size(); ++index)
    buffers_[index].mul_(scale);
  at::Tensor present;
  for (int index = 0; index < weights_.size(); ++index) {
    at::Tensor& gradient = weights_[index].mutable_grad();
    if (!gradient.defined()) {
      if (!present.defined()) present = buffers_.back().cpu();
      if (present.const_data_ptr<float>()[index] == 0) continue;
    }
    if (!gradient.defined() || gradient.is_sparse())
      gradient = at::empty_like(weights_[index]);
    if (!gradient.is_same(sums_[index])) gradient.copy_(sums_[index]);
  }
}

}  // namespace pipeloom::internal
