#include "executor/src/agreement/batch_prints.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <string_view>

#include "executor/src/loss/weigher.h"
#include "executor/src/run/layout.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// Elements of all microbatches together.
constexpr int64_t kPrintSample = 256;

bool HasMaximum(c10::ScalarType type) {
  return !c10::isComplexType(type) && !c10::isFloat8Type(type) &&
         !c10::isBarebonesUnsignedType(type);
}

template <typename PartOf>
at::Tensor SamplesOfBatch(absl::Span<const Batch> batches, PartOf part_of) {
  Tensors samples;
  for (const Batch& batch : batches) {
    const int64_t count = 1 + kPrintSample / std::ssize(batches);
    // The first tensor stands for the rest.
    for (const at::Tensor& tensor : part_of(batch)) {
      if (!HasPlainMemory(tensor) || IsSubclass(tensor) ||
          tensor.is_quantized() || tensor.numel() == 0)
        continue;
      samples.push_back(SampleOf(tensor, count));
      // A sample may miss all of a sparse target's few labels.
      if (HasMaximum(tensor.scalar_type()))
        samples.back().slice(0, -1).copy_(tensor.detach().amax());
      samples.back() = samples.back().to(samples.front().device());
      break;
    }
  }
  return samples.empty() ? at::Tensor() : at::cat(samples).nan_to_num_();
}

}  // namespace

absl::Status BatchPrinter::Take(const at::Tensor& samples,
                                std::optional<uint64_t>& print) {
  const auto keep = [this, &print,
                     call = calls_](absl::Span<const double> values) {
    if (call == latest_ && std::ranges::adjacent_find(
                               values, std::not_equal_to()) != values.end()) {
      print = std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(values.data()),
           values.size() * sizeof(double)});
    }
    return absl::OkStatus();
  };
  return calls_ == 1 ? Audit::Now(samples, keep) : audit_.Fetch(samples, keep);
}

absl::StatusOr<std::optional<BatchPrints>> BatchPrinter::See(const Call& call) {
  const bool is_thorough = std::has_single_bit(++calls_);
  if (is_thorough || calls_ % period_ == 0) {
    latest_ = calls_;
    // Ranks that have lost step with each other show that in any microbatch.
    const auto batches =
        absl::MakeConstSpan(call.microbatches)
            .subspan(0, is_thorough ? call.microbatches.size() : 1);
    inputs_ = targets_ = std::nullopt;
    const at::Tensor targets = SamplesOfBatch(batches, TargetsOf);
    const at::Tensor inputs = SamplesOfBatch(
        batches, [](const Batch& batch) { return batch.inputs; });
    if (targets.defined() && inputs.defined()) {
      PIPELOOM_RETURN_IF_ERROR(Take(targets, targets_));
      PIPELOOM_RETURN_IF_ERROR(Take(inputs, inputs_));
    }
  }
  if (!inputs_ || !targets_) return std::nullopt;
  return BatchPrints{*inputs_, *targets_};
}

}  // namespace pipeloom::internal
