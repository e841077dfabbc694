#include "executor/src/updates/rescaling.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cmath>
#include <functional>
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

// The samples' memory could be used again before another stream had read it.
bool IsCurrent(const std::optional<c10::Stream>& stream) {
  return !stream ||
         *stream == c10::impl::VirtualGuardImpl(stream->device_type())
                        .getStream(stream->device());
}

}  // namespace

bool FactorsDiffer(double a, double b) {
  return std::abs(a - b) > kFactorPrecision * std::max(a, b);
}

GradientSamples::GradientSamples(const Account& account, const Tensors& weights,
                                 int64_t step, Streams& streams)
    : step_(step), stream_(streams.stream(StreamId::kCompute)) {
  std::vector<std::pair<int64_t, size_t>> heap;
  heap.reserve(weights.size());
  for (size_t index = 0; index < weights.size(); ++index)
    heap.emplace_back(weights[index].numel(), index);
  std::ranges::make_heap(heap, std::greater());
  for (; !heap.empty() && gradients_.size() < kMostKeptGradients;
       heap.pop_back()) {
    std::ranges::pop_heap(heap, std::greater());
    const at::Tensor gradient = account.Gradient(weights[heap.back().second]);
    if (!HasPlainMemory(gradient) || IsSubclass(gradient) ||
        gradient.device() != streams.device() || gradient.numel() == 0)
      continue;
    // An alias stays as it is if the trainer gives the tensor other data.
    gradients_.push_back(gradient.detach());
    before_.push_back(SampleOf(gradient, kGradientSample));
  }
}

void GradientSamples::TakeAgain() {
  after_.clear();
  if (!IsCurrent(stream_)) return;
  // A trainer that is short of memory may have taken it away.
  const auto is_gone = [](const at::Tensor& gradient) {
    const auto elements = static_cast<size_t>(gradient.storage_offset() + 1);
    return gradient.storage().nbytes() < elements * gradient.itemsize();
  };
  if (std::ranges::any_of(gradients_, is_gone)) return;
  for (const at::Tensor& gradient : gradients_)
    after_.push_back(SampleOf(gradient, kGradientSample));
}

bool GradientSamples::TakeAgainIfAmong(const Tensors& gradients) {
  if (std::ranges::find_first_of(gradients, gradients_, Aliases) ==
      gradients.end())
    return false;
  TakeAgain();
  return true;
}

absl::Status GradientSamples::Compare(Audit& audit,
                                      std::optional<Rescaling>& found) {
  if (after_.empty()) TakeAgain();
  if (after_.empty() || !IsCurrent(stream_)) return absl::OkStatus();
  std::vector<int64_t> sizes;
  for (const at::Tensor& sample : before_) sizes.push_back(sample.numel());
  before_.insert(before_.end(), after_.begin(), after_.end());
  return audit.Require(at::cat(before_),
                       [&found, sizes, step = step_](Values all) {
                         found.reset();
                         if (const auto factor = CommonFactor(all, sizes))
                           found = {step, *factor};
                         return absl::OkStatus();
                       });
}

}  // namespace pipeloom::internal
