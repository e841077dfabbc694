#include "executor/src/gradients/hook_guard.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "executor/src/gradients/bend_watch.h"
#include "executor/src/operators/operator_tap.h"

namespace pipeloom::internal {
namespace {

using PreHooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;

struct WatchedHooks final : torch::autograd::FunctionPreHook {
  WatchedHooks(PreHooks own, std::string name)
      : hooks(std::move(own)), name_of_weight(std::move(name)) {}

  Tensors operator()(const Tensors& given) override {
    Tensors gradients = given;
    BendWatch watch;
    watch.Follow(given.at(0));
    const OperatorTap tap(watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients);
    watch.Check(gradients.at(0),
                "a hook passes the gradient of " + name_of_weight);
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
    BendWatch watch(/*is_sum=*/true);
    watch.Follow(weight.grad());
    const OperatorTap tap(watch);
    (*hook)(weight);
    watch.Check(weight.grad(),
                "a hook passes the gradient of " + name_of_weight);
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
