#include "executor/src/gradients/gradient_bucket.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// What no gradient has touched is -0, which a sum with anything else loses. So
// a sparse gradient can be made again, with its rows of zeros.
at::Tensor Densified(const at::Tensor& gradient, at::IntArrayRef sizes,
                     at::TensorOptions options) {
  if (gradient.defined() && !gradient.is_sparse())
    return gradient.to(options).contiguous();
  at::Tensor dense = at::full(sizes, -0.0, options);
  if (!gradient.defined()) return dense;
  const at::Tensor merged = gradient.coalesce();
  c10::List<std::optional<at::Tensor>> places;
  for (const at::Tensor& each : merged.indices().to(options.device()).unbind())
    places.push_back(each);
  return dense.index_put_(places, merged.values().to(options) + 0.0);
}

at::Tensor Sparsified(const at::Tensor& dense, int64_t sparse_dim) {
  at::Tensor touched = dense.ne(0).logical_or_(dense.signbit().logical_not_());
  if (sparse_dim < dense.dim()) touched = touched.flatten(sparse_dim).any(-1);
  return at::sparse_coo_tensor(touched.nonzero().t(), dense.index({touched}),
                               dense.sizes(),
                               dense.options().layout(at::kSparse))
      .coalesce();
}

}  // namespace

at::Tensor CopySample(const at::Tensor& values) {
  return SampleOf(values, kCopySample);
}

absl::Status RequireEqualCopies(const at::Tensor& sample,
                                const at::Tensor& other, c10::ScalarType type,
                                std::string complaint, Audit& audit) {
  // Equal optimisers may still round differently here and there.
  const double tolerance =
      IsShort(type) ? 2e-3 : (type == at::kDouble ? 1e-11 : 5e-6);
  return audit.Require(
      at::cat({sample, other}),
      [tolerance, complaint = std::move(complaint)](auto values) {
        return HalvesDiffer(values, tolerance)
                   ? absl::FailedPreconditionError(complaint)
                   : absl::OkStatus();
      });
}

GradientBucket::GradientBucket(const Account& account, const Tensors& weights,
                               Tensors compared, c10::Device device, int ranks,
                               bool sum_in_float32)
    : account_(account), ranks_(ranks), compared_(std::move(compared)) {
  std::ranges::copy_if(weights, std::back_inserter(weights_),
                       [](const at::Tensor& w) { return w.requires_grad(); });
  lacking_ = at::zeros({2, std::ssize(weights_)},
                       at::dtype(at::kFloat).device(device));
  std::map<c10::ScalarType, std::vector<int>> small;
  for (int index = 0; index < weights_.size(); ++index) {
    const at::Tensor& weight = weights_[index];
    const at::Tensor own = account.Gradient(weight);
    if (!own.defined() || own.is_sparse())
      lacking_[own.defined() ? 1 : 0][index].fill_(1);
    c10::ScalarType type = account.GradientType(weight);
    // A sum of two is rounded once in any type.
    if (sum_in_float32 && ranks > 2 && IsShort(type)) type = at::kFloat;
    const at::Tensor& gradient = sums_.emplace_back(Densified(
        own, account.Values(weight).sizes(), at::dtype(type).device(device)));
    if (gradient.numel() >= kUnbucketedElements) {
      buffers_.push_back(gradient);
    } else {
      small[type].push_back(index);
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
  num_summed_ = buffers_.size();
  if (!weights_.empty()) buffers_.push_back(lacking_);
  if (compared_.empty()) return;
  for (const at::Tensor& weight : compared_)
    samples_.push_back(CopySample(account.Values(weight)).to(device));
  sample_sums_ = buffers_.emplace_back(at::cat(samples_));
}

void GradientBucket::Unpack(double scale) {
  for (size_t index = 0; scale != 1.0 && index < num_summed_; ++index)
    buffers_[index].mul_(scale);
  for (int index = 0; index < weights_.size(); ++index) {
    const at::Tensor& weight = weights_[index];
    at::Tensor gradient = account_.Gradient(weight);
    if (!gradient.defined() || gradient.is_sparse()) {
      lacking_ = lacking_.cpu();
      const auto counts = lacking_.accessor<float, 2>();
      const auto without = static_cast<int>(counts[0][index]);
      if (without == ranks_) continue;
      if (without + static_cast<int>(counts[1][index]) == ranks_) {
        weight.mutable_grad() = Sparsified(
            sums_[index].to(weight.device(), account_.GradientType(weight)),
            gradient.defined() ? gradient.sparse_dim() : 1);
        continue;
      }
      gradient = account_.DenseGradient(weight);
    }
    if (!gradient.is_same(sums_[index])) gradient.copy_(sums_[index]);
  }
}

absl::Status GradientBucket::Compare(const std::string& complaint,
                                     Audit& audit) const {
  int64_t offset = 0;
  for (int index = 0; index < compared_.size(); ++index) {
    const at::Tensor& own = samples_[index];
    PIPELOOM_RETURN_IF_ERROR(RequireEqualCopies(
        own, sample_sums_.narrow(0, offset, own.numel()) / ranks_,
        compared_[index].scalar_type(),
        absl::StrCat(account_.NameOf(compared_[index]), complaint), audit));
    offset += own.numel();
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
