#include "executor/src/run/replay.h"

#include <ATen/ATen.h>

#include "absl/strings/str_cat.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Smaller buffers are kept even if they seem unchanged.
constexpr int64_t kAlwaysKept = 1 << 14;
constexpr int64_t kOutputSample = 256;

bool CanChange(const at::Tensor& buffer) {
  return buffer.defined() && !buffer.is_inference() && !IsSubclass(buffer);
}

bool IsCopied(const at::Tensor& buffer) {
  return CanChange(buffer) && buffer.numel() <= kMostCopied;
}

at::Tensor SampleOfFloats(const at::Tensor& tensor, int64_t count) {
  return tensor.defined() && tensor.is_floating_point() &&
                 !IsSubclass(tensor) && tensor.layout() == at::kStrided &&
                 !tensor.is_nested()
             ? SampleOf(tensor, count)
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

void Replay::After(const Tensors& buffers, const Tensors& outputs,
                   Memory& memory) {
  const bool compares = !std::exchange(memory.has_compared, true);
  for (size_t index = 0; index < buffers.size(); ++index) {
    const at::Tensor& buffer = buffers[index];
    at::Tensor& earlier = earlier_[index];
    if (!earlier.defined()) continue;
    if (compares && (buffer.layout() != at::kStrided || !earlier.equal(buffer)))
      memory.changing.insert(index);
    if (buffer.numel() > kAlwaysKept && buffer._version() == versions_[index] &&
        !memory.changing.contains(index))
      earlier.reset();
  }
  samples_.clear();
  for (const at::Tensor& output : outputs)
    samples_.push_back(SampleOfFloats(output, kOutputSample));
}

Replay::Scope::Scope(Replay& replay, const Tensors& buffers, Memory& memory) {
  const bool samples = !std::exchange(memory.has_watched, true);
  const Tensors earlier = std::exchange(replay.earlier_, {});
  for (size_t index = 0; index < buffers.size(); ++index) {
    const at::Tensor& buffer = buffers[index];
    if (IsCopied(buffer)) {
      swapped_.push_back({buffer, buffer.variable_data(), buffer._version(),
                          memory.changing.contains(index)});
      buffer.set_data(earlier[index].defined() ? earlier[index]
                                               : buffer.detach().clone());
    } else if (CanChange(buffer)) {
      watched_.push_back(
          {buffer, buffer._version(),
           samples ? SampleOfFloats(buffer, kAlwaysKept) : at::Tensor()});
    }
  }
}

// Backwards, for a buffer that is listed twice.
Replay::Scope::~Scope() {
  for (auto each = swapped_.rbegin(); each != swapped_.rend(); ++each)
    IgnoringErrors([&] { each->buffer.set_data(each->own); });
}

absl::Status Replay::Scope::EndBackward() const {
  for (const Swapped& each : swapped_) {
    if (each.buffer._version() == each.version) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "both the forward and the backward write to the buffer ",
        ToString(SpecOf(each.buffer)),
        ", and a recomputation cannot tell their changes apart; give each a "
        "buffer of its own, or do not recompute the stage"));
  }
  return absl::OkStatus();
}

absl::Status Replay::Scope::EndForward() {
  for (auto each = swapped_.rbegin(); each != swapped_.rend(); ++each) {
    const int64_t version = each->buffer._version();
    each->changes |= std::exchange(each->version, version) != version;
    if (!each->changes) each->buffer.set_data(each->own);
  }
  std::erase_if(swapped_, [](const Swapped& each) { return !each.changes; });
  for (const auto& [buffer, version, sample] : watched_) {
    if (buffer._version() == version &&
        (!sample.defined() ||
         sample.allclose(SampleOfFloats(buffer, kAlwaysKept), 0, 0,
                         /*equal_nan=*/true))) {
      continue;
    }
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
    const at::Tensor again = SampleOfFloats(outputs[index], kOutputSample);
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
