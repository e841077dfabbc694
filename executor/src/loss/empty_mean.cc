#include "executor/src/loss/empty_mean.h"

#include <ATen/ATen.h>

#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

class ZeroForZero final : public TameHook {
 public:
  Tensors operator()(const Tensors& given, const Tensors& taken) override {
    Tensors results = given;
    const at::Tensor& above = taken.at(0);
    if (!above.defined() || IsSubclass(above)) return results;
    for (at::Tensor& result : results) {
      if (!HasPlainMemory(result) || IsSubclass(result) ||
          result.device() != above.device())
        continue;
      const at::Tensor is_zero = above.eq(0);
      result = result.masked_fill(
          result.sizes() == above.sizes() ? is_zero : is_zero.all(), 0);
    }
    return results;
  }
};

}  // namespace

void KeepZeroGradients(const at::Tensor& loss, uint64_t first_node) {
  if (!loss.defined() || loss.numel() != 1) return;
  std::vector<torch::autograd::Edge> pending = EdgesOf({loss});
  absl::flat_hash_set<const void*> seen;
  while (!pending.empty()) {
    const torch::autograd::Edge edge = std::move(pending.back());
    pending.pop_back();
    if (!edge.is_valid() || edge.function->sequence_nr() < first_node ||
        !seen.insert(edge.function.get()).second)
      continue;
    torch::autograd::Node& node = *edge.function;
    const bool scales = IsOneOf(node, {"Div", "Mul"});
    if (scales) node.add_post_hook(std::make_unique<ZeroForZero>());
    // A mask may have been divided by its sum before the reduction.
    if (scales || RankAt(edge) == 0 || IsOneOf(node, {"Neg", "Stack"}))
      pending.insert(pending.end(), node.next_edges().begin(),
                     node.next_edges().end());
  }
}

}  // namespace pipeloom::internal
