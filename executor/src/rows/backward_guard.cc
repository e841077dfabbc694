#include "executor/src/rows/backward_guard.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/operators/operator_tap.h"

namespace pipeloom::internal {
namespace {

// One node's view of the rows. The watch also knows what the forward has saved.
struct NodeRows {
  // A gradient has its rows where its tensor has them.
  void Show(const Tensors& gradients) const {
    for (size_t index = 0; index < std::min(gradients.size(), axes.size());
         ++index) {
      if (!axes[index] || !gradients[index].defined()) continue;
      watch->Forget(gradients[index]);
      watch->Set(gradients[index], {RowReach::kOwnRow, axes[index]});
    }
  }

  // Those of weights are sums over the rows.
  void Check(const Tensors& gradients) const {
    for (const at::Tensor& gradient : gradients) {
      const RowNote note = watch->Find(gradient);
      if (note.axis && note.reach >= RowReach::kCoupled) {
        throw std::runtime_error(std::string(
            RefuseRows(absl::StrCat("in the backward, ", note.cause->text))
                .message()));
      }
    }
  }

  std::shared_ptr<RowWatch> watch;
  std::vector<std::optional<RowAxis>> axes;
};

using BeforeHook = torch::autograd::FunctionPreHook;
using AfterHook = torch::autograd::FunctionPostHook;

struct RowsBefore final : BeforeHook {
  RowsBefore(NodeRows own, std::vector<std::unique_ptr<BeforeHook>> theirs)
      : rows(std::move(own)), hooks(std::move(theirs)) {}

  Tensors operator()(const Tensors& given) override {
    Tensors gradients = given;
    rows.Show(gradients);
    const OperatorTap tap(*rows.watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients);
    rows.Check(gradients);
    return gradients;
  }

  NodeRows rows;
  std::vector<std::unique_ptr<BeforeHook>> hooks;
};

// It also marks a node whose own operators are followed.
struct RowsAfter final : AfterHook {
  RowsAfter(NodeRows own, std::vector<std::unique_ptr<AfterHook>> theirs)
      : rows(std::move(own)), hooks(std::move(theirs)) {}

  Tensors operator()(const Tensors& results, const Tensors& given) override {
    Tensors gradients = results;
    const OperatorTap tap(*rows.watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients, given);
    rows.Check(gradients);
    return gradients;
  }

  NodeRows rows;
  std::vector<std::unique_ptr<AfterHook>> hooks;
};

template <typename Wrapper, typename Hooks>
void WrapHooks(Hooks& hooks, const NodeRows& rows) {
  auto wrapper = std::make_unique<Wrapper>(rows, std::exchange(hooks, {}));
  hooks.push_back(std::move(wrapper));
}

// The others only run libtorch's derivatives.
bool HasOwnBackward(torch::autograd::Node& node) {
  return !IsBuiltIn(node) && dynamic_cast<TameNode*>(&node) == nullptr &&
         !IsOneOf(node, {"CheckpointFunction", "CompiledFunction",
                         "torch::autograd::CopySlices"});
}

struct NodeTap final : at::ObserverContext {
  explicit NodeTap(RowWatch& watch) : tap(std::in_place, watch) {}
  std::optional<OperatorTap<RowWatch>> tap;
};

std::unique_ptr<at::ObserverContext> TapNode(
    const at::RecordFunction& /*function*/) {
  const auto node = torch::autograd::get_current_node();
  const auto* after =
      !node || node->post_hooks().empty()
          ? nullptr
          : dynamic_cast<RowsAfter*>(node->post_hooks()[0].get());
  if (after == nullptr) return nullptr;
  return std::make_unique<NodeTap>(*after->rows.watch);
}

void UntapNode(const at::RecordFunction& /*function*/,
               at::ObserverContext* context) {
  if (context != nullptr) static_cast<NodeTap*>(context)->tap.reset();
}

}  // namespace

bool GuardBackward(RowWatch& watch, const Tensors& outputs) {
  for (const at::Tensor& output : outputs) watch.Keep(output);
  std::shared_ptr<RowWatch> copy;
  SurveyGraph(EdgesOf(outputs), [&](torch::autograd::Node& node) {
    const bool is_custom = HasOwnBackward(node);
    if (!is_custom && !HasHooks(node)) return;
    NodeRows rows;
    for (uint32_t input = 0; input < node.num_inputs(); ++input)
      rows.axes.push_back(watch.AxisAt(node, input));
    if (std::ranges::count(rows.axes, true,
                           &std::optional<RowAxis>::has_value) == 0)
      return;
    if (copy == nullptr) copy = std::make_shared<RowWatch>(watch);
    rows.watch = copy;
    if (!node.tensor_pre_hooks().empty())
      WrapHooks<RowsBefore>(node.tensor_pre_hooks(), rows);
    if (is_custom || !node.pre_hooks().empty())
      WrapHooks<RowsBefore>(node.pre_hooks(), rows);
    if (is_custom) WrapHooks<RowsAfter>(node.post_hooks(), rows);
  });
  return copy != nullptr;
}

BackwardTap::BackwardTap()
    : handle_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(&TapNode, &UntapNode)
              .scopes({at::RecordScope::BACKWARD_FUNCTION}))) {}

BackwardTap::~BackwardTap() { at::removeCallback(handle_); }

}  // namespace pipeloom::internal
