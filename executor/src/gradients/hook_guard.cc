#include "executor/src/gradients/hook_guard.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <iterator>
#include <memory>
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
  explicit BendWatch(const at::Tensor& gradient) : derived_{{gradient, ""}} {}

  static bool LooksInto(const c10::OperatorHandle& /*handle*/) { return false; }

  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs) {
    bool is_derived = false;
    std::string bend = op.IsRandom() ? std::string(op.name()) : "";
    for (const auto& [tensor, how] : derived_) {
      if (std::ranges::none_of(op.tensors(), [&](const at::Tensor& each) {
            return Aliases(each, tensor);
          }))
        continue;
      is_derived = true;
      if (bend.empty()) bend = how;
    }
    if (is_derived && bend.empty() &&
        op.Is({"abs",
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
               "var"}))
      bend = op.name();
    for (const c10::IValue& output : outputs) {
      if (output.isTensor() && (is_derived || !bend.empty()))
        derived_.emplace_back(output.toTensor(), bend);
    }
  }

  // The first operator on the way to it that is not linear, if any.
  std::string BendOf(const at::Tensor& result) const {
    for (const auto& [tensor, how] : derived_) {
      if (!how.empty() && Aliases(result, tensor)) return how;
    }
    return "";
  }

 private:
  std::vector<std::pair<at::Tensor, std::string>> derived_;
};

struct WatchedHooks final : torch::autograd::FunctionPreHook {
  WatchedHooks(PreHooks own, std::string name)
      : hooks(std::move(own)), name_of_weight(std::move(name)) {}

  Tensors operator()(const Tensors& given) override {
    Tensors gradients = given;
    BendWatch watch(given.at(0));
    const OperatorTap tap(watch);
    for (const auto& hook : hooks) gradients = (*hook)(gradients);
    const std::string bend = watch.BendOf(gradients.at(0));
    TORCH_CHECK(bend.empty(), "a hook passes the gradient of ", name_of_weight,
                " through ", bend,
                ", and would do so for each microbatch's and not for their "
                "sum; do that after the step, or turn `check_rows` off");
    return gradients;
  }

  PreHooks hooks;
  std::string name_of_weight;
};

}  // namespace

bool HookGuard::IsNeeded(const at::Tensor& weight) {
  return !torch::autograd::impl::hooks(weight).empty();
}

HookGuard::HookGuard(at::Tensor weight, std::string name)
    : weight_(std::move(weight)) {
  PreHooks& hooks = torch::autograd::impl::hooks(weight_);
  auto watched =
      std::make_unique<WatchedHooks>(std::exchange(hooks, {}), std::move(name));
  hooks.push_back(std::move(watched));
}

// Meanwhile the trainer may have cleared its hooks, or added some.
HookGuard::~HookGuard() {
  PreHooks& hooks = torch::autograd::impl::hooks(weight_);
  auto* watched =
      hooks.empty() ? nullptr : dynamic_cast<WatchedHooks*>(hooks[0].get());
  if (watched == nullptr) return;
  PreHooks own = std::move(watched->hooks);
  std::move(hooks.begin() + 1, hooks.end(), std::back_inserter(own));
  hooks = std::move(own);
}

}  // namespace pipeloom::internal
