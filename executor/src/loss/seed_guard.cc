#include "executor/src/loss/seed_guard.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "executor/src/autograd/backward_pass.h"

namespace pipeloom::internal {
namespace {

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

std::string FindInjector(const Tensors& outputs) {
  std::string name;
  SurveyGraph(EdgesOf(outputs), [&](torch::autograd::Node& node) {
    if (name.empty() && MayInject(node)) name = node.name();
  });
  return name;
}

}  // namespace

void SeedGuard::NoteReads(int microbatch) {
  if (std::exchange(reads_, weigher_.reads()) == weigher_.reads()) return;
  passes_[microbatch].has_asked = true;
  last_read_ = weigher_.Peek(microbatch);
}

bool SeedGuard::KnowsWeight(int microbatch) const {
  return passes_[microbatch].has_asked ||
         weigher_.Peek(microbatch) == last_read_.value_or(1);
}

bool SeedGuard::EndForward(int microbatch, Footprint footprint,
                           const Tensors& outputs) {
  const auto [found, is_novel] = injectors_.try_emplace(footprint);
  if (is_novel) found->second.name = FindInjector(outputs);
  passes_[microbatch] = {&found->second, is_novel};
  NoteReads(microbatch);
  return is_novel;
}

absl::Status SeedGuard::CheckOwnBackward(int microbatch,
                                         bool is_recomputed) const {
  if (is_recomputed) {
    return absl::FailedPreconditionError(
        "the stage's forward runs a backward of its own, which its "
        "recomputation would add again; give that loss to add_loss");
  }
  if (KnowsWeight(microbatch)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the stage's forward runs a backward of its own, and has not asked for "
      "this microbatch's weight; give that loss to add_loss, or multiply it by "
      "stage_context().loss_weight");
}

void SeedGuard::EndLoss(int microbatch, const Tensors& outputs) {
  const Pass& pass = passes_[microbatch];
  if (pass.is_novel && pass.injector->name.empty())
    *pass.injector = {FindInjector(outputs), /*is_in_loss=*/true};
  if (pass.injector->is_in_loss && !pass.injector->name.empty())
    NoteReads(microbatch);
}

absl::Status SeedGuard::EndBackward(int microbatch, bool is_over) {
  NoteReads(microbatch);
  const std::string& name = passes_[microbatch].injector->name;
  if (!is_over || name.empty() || KnowsWeight(microbatch))
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      name,
      " takes a loss beside a tensor, as a function does that makes up a "
      "gradient, and its stage has not asked for this microbatch's weight; "
      "give that loss to add_loss, or multiply the gradient by "
      "stage_context().loss_weight"));
}

}  // namespace pipeloom::internal
