#include "executor/src/run/replay.h"

#include <ATen/ATen.h>

#include "absl/strings/str_cat.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Larger buffers are tables or frozen weights, and are only watched.
constexpr int64_t kMostCopied = 1 << 20;
// Smaller ones are kept even if they seem unchanged, since a write through
// `data` leaves no trace.
constexpr int64_t kAlwaysKept = 1 << 14;

bool CanChange(const at::Tensor& buffer) {
  return buffer.defined() && !buffer.is_inference() && !IsSubclass(buffer);
}

bool IsCopied(const at::Tensor& buffer) {
  return CanChange(buffer) && buffer.numel() <= kMostCopied;
}

at::Tensor OutputSample(const at::Tensor& output) {
  return output.defined() && output.is_floating_point() &&
                 !IsSubclass(output) && output.layout() == at::kStrided &&
                 !output.is_nested()
             ? SampleOf(output, 256)
             : at::Tensor();
}

}  // namespace

void Replay::Before(const Tensors& buffers) {
  earlier_.assign(buffers.size(), {});
  versions_.assign(buffers.size(), 0);
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (!IsCopied(buffers[index])) continue;
    earlier_[index] = buffers[index].detach().clone();
    versions_[index] = buffers[index]._version();
  }
}

void Replay::After(const Tensors& buffers, const Tensors& outputs) {
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (earlier_[index].defined() && earlier_[index].numel() > kAlwaysKept &&
        buffers[index]._version() == versions_[index]) {
      earlier_[index].reset();
    }
  }
  samples_.clear();
  for (const at::Tensor& output : outputs)
    samples_.push_back(OutputSample(output));
}

Replay::Scope::Scope(Replay& replay, const Tensors& buffers) {
  const Tensors earlier = std::exchange(replay.earlier_, {});
  for (size_t index = 0; index < buffers.size(); ++index) {
    const at::Tensor& buffer = buffers[index];
    if (IsCopied(buffer)) {
      swapped_.emplace_back(buffer, buffer.variable_data());
      buffer.set_data(earlier[index].defined() ? earlier[index]
                                               : buffer.detach().clone());
    } else if (CanChange(buffer)) {
      watched_.emplace_back(buffer, buffer._version());
    }
  }
}

// Backwards, for a buffer that is listed twice.
Replay::Scope::~Scope() {
  for (auto each = swapped_.rbegin(); each != swapped_.rend(); ++each)
    IgnoringErrors([&] { each->first.set_data(each->second); });
}

absl::Status Replay::Scope::Check() const {
  for (const auto& [buffer, version] : watched_) {
    if (buffer._version() == version) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the recomputation changed the buffer ", ToString(SpecOf(buffer)),
        " a second time; let the stage leave it alone while `recomputing`"));
  }
  return absl::OkStatus();
}

absl::Status Replay::Compare(const Tensors& outputs, const std::string& place,
                             Audit& audit) {
  absl::Status differs = absl::FailedPreconditionError(absl::StrCat(
      "the recomputation of ", place,
      " gave other outputs than its forward; the stage must take its random "
      "numbers from libtorch's default generators, and keep its state in "
      "buffers"));
  const Tensors samples = std::exchange(samples_, {});
  if (outputs.size() != samples.size()) return differs;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const at::Tensor again = OutputSample(outputs[index]);
    if (!again.defined() || !samples[index].defined()) continue;
    if (again.numel() != samples[index].numel()) return differs;
    // An accelerator's kernels may sum in any order, and in 16 bits.
    const c10::ScalarType type = outputs[index].scalar_type();
    const double tolerance = type == at::kDouble                ? 1e-7
                             : again.is_cpu() && !IsShort(type) ? 1e-4
                                                                : 3e-2;
    PIPELOOM_RETURN_IF_ERROR(
        audit.Require(at::cat({samples[index], again}), [=](auto values) {
          return HalvesDiffer(values, tolerance) ? differs : absl::OkStatus();
        }));
  }
  return absl::OkStatus();
}

}  // namespace pipeloom::internal
