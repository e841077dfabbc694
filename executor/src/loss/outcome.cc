#include "executor/src/loss/outcome.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_split.h"

namespace pipeloom::internal {
namespace {

enum BufferSlot : int64_t { kMass, kIsTotal, kLoss, kFirstMetric };

}  // namespace

void CallOutcome::Reduce(Call& call) {
  if (!call.has_last_stage) return;
  StepResult& result = call.result;
  if (!result.outputs.empty()) result.outputs.resize(call.active);
  if (!result.microbatch_losses.empty()) {
    result.microbatch_losses.resize(call.active);
    result.loss = weigher_.Total(call.weighed_losses);
  }
  names_ = metrics_.Names();
  reduced_ = metrics_.Reduce(weigher_);
}

const at::Tensor& CallOutcome::Buffer(const Call& call) {
  if (buffer_.defined()) return buffer_;
  buffer_ = at::zeros({kFirstMetric + std::ranges::count(names_, '\n')},
                      at::dtype(at::kDouble).device(device_));
  if (!call.has_last_stage) return buffer_;
  const at::Tensor mass = weigher_.Mass(device_);
  const bool is_total = weigher_.is_total();
  buffer_[kMass].copy_(mass);
  if (is_total) buffer_[kIsTotal].fill_(1);
  if (!call.result.loss.defined()) {
    buffer_[kLoss].fill_(std::nan(""));
  } else {
    buffer_[kLoss].copy_(call.result.loss).mul_(mass);
  }
  int slot = kFirstMetric;
  for (const auto& [key, value] : reduced_)
    buffer_[slot++].copy_(Metrics::IsMean(key) ? value * mass : value);
  return buffer_;
}

void CallOutcome::Finish(Call& call) {
  if (buffer_.defined()) {
    const at::Tensor mass = buffer_[kMass];
    const at::Tensor means = buffer_ / mass.where(mass > 0, 1);
    call.result.loss =
        buffer_[kLoss].where(buffer_[kIsTotal] > 0, means[kLoss]);
    call.result.count = mass.where(buffer_[kIsTotal] == 0, std::nan(""));
    int slot = kFirstMetric;
    for (const absl::string_view line :
         absl::StrSplit(names_, '\n', absl::SkipEmpty())) {
      const std::string key(line);
      reduced_[key] = (Metrics::IsMean(key) ? means : buffer_)[slot++];
    }
  }
  at::Tensor& loss = call.result.loss;
  if (const at::Tensor added = Metrics::TakeAddedLoss(reduced_);
      added.defined())
    loss = loss + added.to(loss.scalar_type());
  call.result.metrics.merge(Metrics::TakeReturned(reduced_));
  for (const auto& [key, value] : reduced_) {
    TORCH_CHECK(
        call.result.metrics.emplace(key.substr(1), value).second,
        "the metric \"", key.substr(1),
        "\" is given in two ways: as a mean, as a sum or beside the loss");
  }
  Clear();
}

void CallOutcome::Clear() {
  metrics_.Clear();
  reduced_.clear();
  names_.clear();
  buffer_.reset();
}

}  // namespace pipeloom::internal
