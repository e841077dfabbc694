#include "executor/src/loss/even_statistic.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>
#include <utility>

namespace pipeloom::internal {
namespace {

// A mean in which each place counts otherwise, so that swapped values show.
at::Tensor SlantedMean(const at::Tensor& values) {
  const at::Tensor slant =
      at::arange(1, values.numel() + 1, values.options()).sqrt_();
  return values.mul(slant).sum() / slant.sum();
}

}  // namespace

void EvenStatistic::Add(const Tensors& statistics, int microbatch) {
  // One number of the host's can be added to a device's with no wait.
  at::Tensor digest;
  for (const at::Tensor& each : statistics) {
    if (each.is_complex() || each.numel() == 0) continue;
    const at::Tensor own =
        SlantedMean(each.flatten().to(at::kDouble).abs().nan_to_num_(0, 0, 0));
    digest = digest.defined() ? own + digest * std::numbers::phi : own;
  }
  if (!digest.defined()) return;
  if (std::exchange(latest_microbatch_, microbatch) >= microbatch ||
      steps_.empty()) {
    if (steps_.size() == kMostStepsKept) steps_.clear();
    steps_.push_back({digest, digest});
  } else {
    Tensors& range = steps_.back();
    range = {range[0].minimum(digest), range[1].maximum(digest)};
  }
}

std::optional<double> EvenStatistic::Take() {
  if (steps_.empty()) return std::nullopt;
  Tensors ranges;
  for (const Tensors& range : std::exchange(steps_, {}))
    ranges.push_back(at::stack(range).cpu());
  const Tensors ends = at::stack(ranges).unbind(1);
  return ends[0].allclose(ends[1], 1e-4, 0)
             ? SlantedMean(ends[1]).item<double>()
             : std::nan("");
}

}  // namespace pipeloom::internal
