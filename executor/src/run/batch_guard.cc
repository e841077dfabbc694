#include "executor/src/run/batch_guard.h"

#include <torch/csrc/autograd/generated/Functions.h>

#include "absl/strings/str_cat.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

template <typename Type>
bool IsScaling(const torch::autograd::Node& node) {
  const auto* embedding = dynamic_cast<const Type*>(&node);
  return embedding != nullptr && embedding->scale_grad_by_freq;
}

}  // namespace

SideWatch::SideWatch(const Call& call, int microbatch)
    : call_(call), microbatch_(microbatch) {
  for (const auto& entry : call.microbatch(microbatch).side)
    versions_.push_back(VersionOf(entry.second));
}

absl::Status SideWatch::Check(bool may_edit_its_own) const {
  const int64_t* version = versions_.data();
  for (const auto& [name, tensor] : call_.microbatch(microbatch_).side) {
    if (VersionOf(tensor) == *version++) continue;
    int holders = 0;
    for (const Batch& batch : call_.microbatches) {
      const auto found = batch.side.find(name);
      if (found != batch.side.end() && found->second.is_same(tensor)) ++holders;
    }
    if (may_edit_its_own && holders == 1) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the stage has written to the keyword input \"", name, "\", which ",
        holders > 1 ? "other microbatches have too"
                    : "other ranks would miss, or a recomputation repeat",
        "; edit a copy, and return it if later stages need it"));
  }
  return absl::OkStatus();
}

bool ScalesByFrequency(const Tensors& outputs) {
  namespace nodes = torch::autograd::generated;
  bool scales = false;
  SurveyGraph(EdgesOf(outputs), [&](torch::autograd::Node& node) {
    scales |= IsScaling<nodes::EmbeddingBackward0>(node) ||
              IsScaling<nodes::EmbeddingBagBackward0>(node);
  });
  return scales;
}

}  // namespace pipeloom::internal
