#include "executor/src/gradients/rescaling.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

constexpr size_t kMostKeptGradients = 4;
constexpr int64_t kGradientSample = 64;
constexpr double kFactorPrecision = 0.01;

using Values = absl::Span<const double>;

double Dot(Values a, Values b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// `values` are the samples of those `sizes`, and then the same again later. One
// gradient alone does not tell clipping from a rule for each weight.
std::optional<double> CommonFactor(Values values,
                                   const std::vector<int64_t>& sizes) {
  std::vector<double> factors;
  size_t place = 0;
  for (const int64_t size : sizes) {
    const Values before = values.subspan(place, size);
    const Values after = values.subspan(values.size() / 2 + place, size);
    place += size;
    if (Dot(before, before) == 0) continue;
    const double factor = Dot(before, after) / Dot(before, before);
    const double cosine =
        factor * std::sqrt(Dot(before, before) / Dot(after, after));
    if (!std::isfinite(cosine) ||
        cosine < 1 - kFactorPrecision * kFactorPrecision)
      return std::nullopt;
    factors.push_back(factor);
  }
  if (factors.size() < 2) return std::nullopt;
  const auto [low, high] = std::ranges::minmax(factors);
  return FactorsDiffer(low, high) ? std::nullopt
                                  : std::optional((low + high) / 2);
}

}  // namespace

bool FactorsDiffer(double a, double b) {
  return std::abs(a - b) > kFactorPrecision * std::max(a, b);
}

void RescalingWatch::Keep(const Account& account, int64_t step) {
  step_ = step;
  stream_ = streams_.stream(StreamId::kCompute);
  Tensors weights = account.listed().all;
  std::ranges::stable_sort(weights, {}, &at::Tensor::numel);
  for (const at::Tensor& weight : weights) {
    if (gradients_.size() == kMostKeptGradients) break;
    if (!weight.requires_grad()) continue;
    const at::Tensor gradient = account.Gradient(weight);
    if (!HasPlainMemory(gradient) || IsSubclass(gradient) ||
        gradient.device() != streams_.device() || gradient.numel() == 0)
      continue;
    // An alias stays as it is if the trainer gives the tensor other data.
    gradients_.push_back(gradient.detach());
    samples_.push_back(SampleOf(gradient, kGradientSample));
  }
}

absl::Status RescalingWatch::Compare(Audit& audit) {
  // Their memory could be used again before another stream had read it.
  if (stream_ != streams_.stream(StreamId::kCompute)) Clear();
  Tensors samples = std::exchange(samples_, {});
  std::vector<int64_t> sizes;
  for (const at::Tensor& gradient : std::exchange(gradients_, {})) {
    // A trainer that is short of memory may have taken it away.
    const auto elements = static_cast<size_t>(gradient.storage_offset() + 1);
    if (gradient.storage().nbytes() < elements * gradient.itemsize())
      return absl::OkStatus();
    samples.push_back(SampleOf(gradient, kGradientSample));
    sizes.push_back(samples.back().numel());
  }
  if (sizes.empty()) return absl::OkStatus();
  return audit.Require(at::cat(samples),
                       [this, sizes, step = step_](Values all) {
                         latest_.reset();
                         if (const auto factor = CommonFactor(all, sizes))
                           latest_ = {step, *factor};
                         return absl::OkStatus();
                       });
}

}  // namespace pipeloom::internal
