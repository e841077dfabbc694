#include "executor/src/rows/backward_guard.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/gradients/bend_watch.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// Whether it is 1 / sqrt(k * elements) for a small whole k, as in LSQ, and not
// a number that people write.
bool ComesFromCount(double factor, int64_t elements) {
  const double multiple = 1 / (factor * factor) / static_cast<double>(elements);
  const auto is_whole = [](double number) {
    return std::abs(number - std::round(number)) < 1e-9 * number;
  };
  return elements > 1 && multiple < 1e5 && is_whole(multiple) &&
         !is_whole(1e4 * factor);
}

// Follows one node's hooks and its own backward.
class NodeWatch {
 public:
  // `rows` knows what the forward has saved. The node's gradients have their
  // rows at `axes`, or are all a weight's.
  NodeWatch(std::shared_ptr<RowWatch> rows,
            std::vector<std::optional<RowAxis>> axes, const std::string& name,
            bool has_replicas, const Leftovers& leftovers, int microbatch)
      : rows_(std::move(rows)),
        axes_(std::move(axes)),
        what_(absl::StrCat(name, " or its hook passes a weight's gradient")),
        has_replicas_(has_replicas),
        leftovers_(leftovers),
        microbatch_(microbatch) {}

  void Show(const Tensors& gradients) {
    const bool has_rows = std::ranges::any_of(axes_, &Axis::has_value);
    for (size_t index = 0; index < std::min(gradients.size(), axes_.size());
         ++index) {
      const at::Tensor& gradient = gradients[index];
      if (!HasPlainMemory(gradient)) continue;
      rows_->Forget(gradient);
      shown_[gradient] = true;
      if (!has_rows) bends_.Follow(gradient);
      if (!axes_[index]) continue;
      if (has_replicas_) of_rows_.Follow(gradient);
      rows_->Set(gradient, {RowReach::kOwnRow, axes_[index]});
      elements_ = gradient.numel();
    }
  }

  // After each part, so that it keeps no gradient.
  void Check(const Tensors& gradients) {
    TORCH_CHECK(!takes_other_rows_,
                "a gradient hook or a custom backward takes an activation that "
                "another microbatch's forward has left behind; let it keep its "
                "own, as in a closure, or turn `check_rows` off");
    const BendWatch bends = std::exchange(bends_, BendWatch());
    const BendWatch of_rows = std::exchange(of_rows_, BendWatch());
    for (const at::Tensor& gradient : gradients) {
      const std::string clipping = of_rows.Clipping(gradient);
      TORCH_CHECK(clipping.empty(), "an activation's gradient goes through ",
                  clipping,
                  ", and until they are averaged it is as many times too large "
                  "as there are replicas; multiply the bound by their number, "
                  "and turn `check_rows` off");
      const RowNote note = rows_->Find(gradient);
      if (note.axis && note.reach >= RowReach::kCoupled)
        Refuse(note.cause->text);
      if (note.axis) continue;
      bends.Check(gradient, what_);
      if (note.reach >= RowReach::kJoined && !counter_.empty())
        Refuse(absl::StrCat(counter_, " takes a factor from their number"));
    }
  }

  static bool LooksInto(const OperatorCall& op) {
    return RowWatch::LooksInto(op);
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs) {
    for (const at::Tensor& tensor : op.tensors()) {
      // A message's memory, or a workspace, serves several microbatches.
      takes_other_rows_ |= leftovers_.IsOfAnother(tensor, microbatch_) &&
                           !IsOnlyAShape(op, tensor) &&
                           shown_.Find(tensor) == nullptr &&
                           rows_->Find(tensor).reach == RowReach::kNothing;
    }
    rows_->See(op, outputs);
    bends_.See(op, outputs);
    of_rows_.See(op, outputs);
    // A sum over the rows is a weight's gradient.
    for (const at::Tensor& result : op.Results(outputs)) {
      const RowNote note = rows_->Find(result);
      if (note.reach == RowReach::kJoined && !note.axis) bends_.Follow(result);
    }
    for (const double number : op.Numbers()) {
      if (op.Is({"div", "mul"}) &&
          ComesFromCount(op.Is({"mul"}) ? number : 1 / number, elements_))
        counter_ = op.name();
    }
  }

 private:
  using Axis = std::optional<RowAxis>;

  [[noreturn]] static void Refuse(const std::string& why) {
    throw std::runtime_error(std::string(
        RefuseRows(absl::StrCat("in the backward, ", why)).message()));
  }

  const std::shared_ptr<RowWatch> rows_;
  const std::vector<Axis> axes_;
  const std::string what_;
  const bool has_replicas_;
  const Leftovers& leftovers_;
  const int microbatch_;
  ByMemory<bool> shown_;
  bool takes_other_rows_ = false;
  BendWatch bends_;
  BendWatch of_rows_;
  // Of a gradient with rows, and the operator that has divided by them.
  int64_t elements_ = 0;
  std::string counter_;
};

using BeforeHook = torch::autograd::FunctionPreHook;
using AfterHook = torch::autograd::FunctionPostHook;

struct RowsBefore final : BeforeHook {
  RowsBefore(std::shared_ptr<NodeWatch> own,
             std::vector<std::unique_ptr<BeforeHook>> theirs)
      : watch(std::move(own)), hooks(std::move(theirs)) {}

  Tensors operator()(const Tensors& given) override {
    Tensors gradients = given;
    watch->Show(gradients);
    const OperatorTap tap(*watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients);
    watch->Check(gradients);
    if (precedes_code) watch->Show(gradients);
    return gradients;
  }

  std::shared_ptr<NodeWatch> watch;
  std::vector<std::unique_ptr<BeforeHook>> hooks;
  // The node's own backward is followed too.
  bool precedes_code = false;
};

// It also marks a node whose own operators are followed.
struct RowsAfter final : AfterHook {
  RowsAfter(std::shared_ptr<NodeWatch> own,
            std::vector<std::unique_ptr<AfterHook>> theirs)
      : watch(std::move(own)), hooks(std::move(theirs)) {}

  Tensors operator()(const Tensors& results, const Tensors& given) override {
    Tensors gradients = results;
    const OperatorTap tap(*watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients, given);
    watch->Check(gradients);
    return gradients;
  }

  std::shared_ptr<NodeWatch> watch;
  std::vector<std::unique_ptr<AfterHook>> hooks;
};

template <typename Wrapper, typename Hooks>
Wrapper& WrapHooks(Hooks& hooks, const std::shared_ptr<NodeWatch>& watch) {
  auto wrapper = std::make_unique<Wrapper>(watch, std::exchange(hooks, {}));
  return static_cast<Wrapper&>(*hooks.emplace_back(std::move(wrapper)));
}

// The others only run libtorch's derivatives.
bool HasOwnBackward(torch::autograd::Node& node) {
  return IsCustom(node) &&
         !IsOneOf(node, {"CheckpointFunction", "CompiledFunction",
                         "WeightGradients", "torch::autograd::CopySlices"});
}

struct NodeTap final : at::ObserverContext {
  explicit NodeTap(NodeWatch& watch) : tap(std::in_place, watch) {}
  std::optional<OperatorTap<NodeWatch>> tap;
};

std::unique_ptr<at::ObserverContext> TapNode(
    const at::RecordFunction& /*function*/) {
  const auto node = torch::autograd::get_current_node();
  const auto* after =
      !node || node->post_hooks().empty()
          ? nullptr
          : dynamic_cast<RowsAfter*>(node->post_hooks()[0].get());
  if (after == nullptr) return nullptr;
  return std::make_unique<NodeTap>(*after->watch);
}

void UntapNode(const at::RecordFunction& /*function*/,
               at::ObserverContext* context) {
  if (context != nullptr) static_cast<NodeTap*>(context)->tap.reset();
}

}  // namespace

bool GuardBackward(RowWatch& watch, const Tensors& outputs, bool has_replicas,
                   const Leftovers& leftovers, int microbatch) {
  bool has_sight = false;
  for (const at::Tensor& output : outputs)
    has_sight |= watch.Keep(output).reach >= RowReach::kOwnRow;
  std::shared_ptr<RowWatch> copy;
  SurveyGraph(EdgesOf(outputs), [&](torch::autograd::Node& node) {
    const bool is_custom = HasOwnBackward(node);
    if (!is_custom && !HasHooks(node)) return;
    std::vector<std::optional<RowAxis>> axes;
    bool has_rows = false;
    bool is_of_weights = true;
    for (uint32_t input = 0; input < node.num_inputs(); ++input) {
      const std::optional<RowNote> note = watch.NoteAt(node, input);
      axes.push_back(note ? note->axis : std::nullopt);
      has_rows |= axes.back().has_value();
      is_of_weights &= note && note->reach == RowReach::kNothing;
    }
    if (!has_rows && !(is_of_weights && has_sight)) return;
    if (copy == nullptr) copy = std::make_shared<RowWatch>(watch);
    const auto own =
        std::make_shared<NodeWatch>(copy, std::move(axes), node.name(),
                                    has_replicas, leftovers, microbatch);
    if (!node.tensor_pre_hooks().empty())
      WrapHooks<RowsBefore>(node.tensor_pre_hooks(), own);
    if (is_custom || !node.pre_hooks().empty())
      WrapHooks<RowsBefore>(node.pre_hooks(), own).precedes_code = is_custom;
    if (is_custom) WrapHooks<RowsAfter>(node.post_hooks(), own);
  });
  return copy != nullptr;
}

BackwardTap::BackwardTap()
    : ScopedCallback(at::RecordScope::BACKWARD_FUNCTION,
                     at::RecordFunctionCallback(&TapNode, &UntapNode)) {}

}  // namespace pipeloom::internal
