#include "executor/src/gradients/hook_guard.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "executor/src/operators/operator_tap.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

using PreHooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;

// Follows what operators make of a gradient.
class BendWatch {
 public:
  // What `is_sum` holds earlier microbatches' gradients too.
  BendWatch(const at::Tensor& gradient, bool is_sum)
      : derived_{{gradient, {}}}, is_sum_(is_sum) {}

  static bool LooksInto(const c10::OperatorHandle& /*handle*/) { return false; }

  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs) {
    // An average over ranks may be taken again and again.
    has_averaged_ |= op.IsCollective();
    Marks marks;
    if (op.IsRandom()) marks.bend = op.name();
    size_t count = 0;
    for (const at::Tensor& tensor : op.tensors())
      count += Gather(tensor, marks) ? 1 : 0;
    if (count == 0 && marks.bend.empty()) return;
    if (marks.bend.empty() && Bends(op, count)) marks.bend = op.name();
    if (marks.scaling.empty() && is_sum_ && Scales(op))
      marks.scaling = op.name();
    for (at::Tensor& result : op.Results(outputs))
      derived_.emplace_back(std::move(result), marks);
  }

  void Check(const at::Tensor& result, const std::string& name) const {
    Marks marks;
    Gather(result, marks);
    const std::string& bend =
        marks.bend.empty() && !has_averaged_ ? marks.scaling : marks.bend;
    TORCH_CHECK(bend.empty(), "a hook passes the gradient of ", name,
                " through ", bend,
                ", and would do so for each microbatch and not once; do that "
                "after the step, or turn `check_rows` off");
  }

 private:
  // The first operators on the way to a tensor that are not linear, and that
  // scale a sum, if any.
  struct Marks {
    std::string bend;
    std::string scaling;
  };

  // Returns whether `tensor` comes from the gradient.
  bool Gather(const at::Tensor& tensor, Marks& marks) const {
    bool is_derived = false;
    for (const auto& [each, own] : derived_) {
      if (!Aliases(tensor, each)) continue;
      is_derived = true;
      if (marks.bend.empty()) marks.bend = own.bend;
      if (marks.scaling.empty()) marks.scaling = own.scaling;
    }
    return is_derived;
  }

  static bool Scales(const OperatorCall& op) {
    return op.Is({"_foreach_div", "_foreach_mul", "div", "mul"}) &&
           std::ranges::any_of(op.Numbers(), [](double number) {
             return number != 0 && number != 1;
           });
  }

  // `count` of its operands come from the gradient.
  static bool Bends(const OperatorCall& op, size_t count) {
    std::string_view name = op.name();
    if (name.starts_with("_foreach_")) name.remove_prefix(9);
    const auto is = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::find(names, name) != names.end();
    };
    if (is({"add", "addcdiv", "addcmul", "lerp", "rsub", "sub"}))
      return count < op.tensors().size() || op.tensors().size() == 1;
    return is({"abs",
               "amax",
               "clamp",
               "clamp_max",
               "clamp_min",
               "clip",
               "ge",
               "gt",
               "hardtanh",
               "kthvalue",
               "le",
               "linalg_norm",
               "linalg_vector_norm",
               "lt",
               "max",
               "maximum",
               "min",
               "minimum",
               "norm",
               "pow",
               "quantile",
               "renorm",
               "round",
               "sign",
               "square",
               "std",
               "tanh",
               "topk",
               "var"});
  }

  std::vector<std::pair<at::Tensor, Marks>> derived_;
  const bool is_sum_;
  bool has_averaged_ = false;
};

struct WatchedHooks final : torch::autograd::FunctionPreHook {
  WatchedHooks(PreHooks own, std::string name)
      : hooks(std::move(own)), name_of_weight(std::move(name)) {}

  Tensors operator()(const Tensors& given) override {
    Tensors gradients = given;
    BendWatch watch(given.at(0), /*is_sum=*/false);
    const OperatorTap tap(watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients);
    watch.Check(gradients.at(0), name_of_weight);
    return gradients;
  }

  PreHooks hooks;
  std::string name_of_weight;
};

using PostHook = torch::autograd::PostAccumulateGradHook;

struct WatchedPostHook final : PostHook {
  WatchedPostHook(std::unique_ptr<PostHook> own, std::string name)
      : hook(std::move(own)), name_of_weight(std::move(name)) {}

  void operator()(const at::Tensor& weight) override {
    BendWatch watch(weight.grad(), /*is_sum=*/true);
    const OperatorTap tap(watch);
    (*hook)(weight);
    watch.Check(weight.grad(), name_of_weight);
  }

  std::unique_ptr<PostHook> hook;
  std::string name_of_weight;
};

}  // namespace

bool HookGuard::IsNeeded(const at::Tensor& weight) {
  return !torch::autograd::impl::hooks(weight).empty() ||
         torch::autograd::impl::post_acc_grad_hooks(weight) != nullptr;
}

HookGuard::HookGuard(at::Tensor weight, const std::string& name, bool is_last)
    : weight_(std::move(weight)) {
  if (auto& post = torch::autograd::impl::post_acc_grad_hooks(weight_);
      post != nullptr && !is_last)
    post = std::make_unique<WatchedPostHook>(std::move(post), name);
  PreHooks& hooks = torch::autograd::impl::hooks(weight_);
  if (hooks.empty()) return;
  auto watched = std::make_unique<WatchedHooks>(std::exchange(hooks, {}), name);
  hooks.push_back(std::move(watched));
}

// Meanwhile the trainer may have cleared its hooks, or added some.
HookGuard::~HookGuard() {
  auto& post = torch::autograd::impl::post_acc_grad_hooks(weight_);
  if (auto* own = dynamic_cast<WatchedPostHook*>(post.get()))
    post = std::move(own->hook);
  PreHooks& hooks = torch::autograd::impl::hooks(weight_);
  auto* watched =
      hooks.empty() ? nullptr : dynamic_cast<WatchedHooks*>(hooks[0].get());
  if (watched == nullptr) return;
  PreHooks own = std::move(watched->hooks);
  std::move(hooks.begin() + 1, hooks.end(), std::back_inserter(own));
  hooks = std::move(own);
}

}  // namespace pipeloom::internal
