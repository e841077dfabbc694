#include "executor/src/agreement/batch_prints.h"

#include <ATen/ATen.h>

#include <functional>
#include <string_view>

#include "executor/src/agreement/audit.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

constexpr int64_t kPrintSample = 256;

template <typename PartOf>
std::optional<uint64_t> PrintOf(const Call& call, bool may_wait,
                                PartOf part_of) {
  Tensors samples;
  for (const Batch& batch : call.microbatches) {
    // The first tensor stands for the rest.
    for (const at::Tensor& tensor : part_of(batch)) {
      if (!HasPlainMemory(tensor) || IsSubclass(tensor) ||
          tensor.is_quantized() || tensor.numel() == 0)
        continue;
      if (!may_wait && !tensor.is_cpu()) return std::nullopt;
      samples.push_back(SampleOf(tensor, kPrintSample).cpu());
      break;
    }
  }
  if (samples.empty()) return std::nullopt;
  const at::Tensor all = at::cat(samples).nan_to_num_();
  if (all.min().equal(all.max())) return std::nullopt;
  return std::hash<std::string_view>()(
      {static_cast<const char*>(all.const_data_ptr()), all.nbytes()});
}

}  // namespace

std::optional<BatchPrints> PrintsOf(const Call& call, bool may_wait) {
  const auto targets = PrintOf(call, may_wait, TargetsOf);
  if (!targets) return std::nullopt;
  const auto inputs =
      PrintOf(call, may_wait, [](const Batch& batch) { return batch.inputs; });
  if (!inputs) return std::nullopt;
  return BatchPrints{*inputs, *targets};
}

}  // namespace pipeloom::internal
