#include "executor/src/run/batch_guard.h"

#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

template <typename Type>
bool ScalesByFrequency(const torch::autograd::Node& node) {
  const auto* embedding = dynamic_cast<const Type*>(&node);
  return embedding != nullptr && embedding->scale_grad_by_freq;
}

bool IsOneNumber(const torch::autograd::Edge& edge) {
  return edge.is_valid() && RankAt(edge) == 0;
}

// Whether it is a mean or a sum of something that a layer has computed.
bool IsLoss(const torch::autograd::Edge& edge) {
  if (!IsOneNumber(edge)) return false;
  torch::autograd::Node& node = *edge.function;
  if (std::ranges::any_of(node.next_edges(), IsLoss)) return true;
  if (!IsOneOf(node, {"Mean", "MseLoss", "NllLoss", "Sum"})) return false;
  bool has_layer = false;
  SurveyGraph(node.next_edges(), [&](torch::autograd::Node& each) {
    has_layer |= dynamic_cast<TameNode*>(&each) != nullptr ||
                 IsOneOf(each, {"Addmm", "Bmm", "Convolution", "Mm"});
  });
  return has_layer;
}

// Wrappers pass on as many tensors as they take.
bool MayInject(torch::autograd::Node& node) {
  return IsCustom(node) && node.num_inputs() == 1 &&
         !IsOneOf(node, {"CheckpointFunction", "CompiledFunction",
                         "WeightGradients", "_Graph"}) &&
         !absl::StrContains(node.name(), "CopySlices") &&
         std::ranges::any_of(node.next_edges(),
                             [](const auto& edge) {
                               return edge.is_valid() && !IsOneNumber(edge);
                             }) &&
         std::ranges::any_of(node.next_edges(), IsLoss);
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

void Hazards::Survey(const Tensors& outputs) {
  namespace nodes = torch::autograd::generated;
  SurveyGraph(EdgesOf(outputs), [&](torch::autograd::Node& node) {
    scales_by_frequency |=
        ScalesByFrequency<nodes::EmbeddingBackward0>(node) ||
        ScalesByFrequency<nodes::EmbeddingBagBackward0>(node);
    if (injector.empty() && MayInject(node)) injector = node.name();
  });
}

}  // namespace pipeloom::internal
