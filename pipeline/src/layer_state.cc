#include "pipeline/src/layer_state.h"

#include <c10/core/GradMode.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <utility>

namespace pipeloom::internal {
namespace {

namespace optim = torch::optim;

// By the ending that each has in a file, after its weight's name.
using Moments = std::map<std::string, at::Tensor*>;

template <typename Adam>
Moments MomentsOf(Adam& state) {
  return {{".mean", &state.exp_avg()},
          {".square", &state.exp_avg_sq()},
          {".max_square", &state.max_exp_avg_sq()}};
}
Moments MomentsOf(optim::SGDParamState& state) {
  return {{".momentum", &state.momentum_buffer()}};
}
Moments MomentsOf(optim::AdagradParamState& state) {
  return {{".sum", &state.sum()}};
}
Moments MomentsOf(optim::RMSpropParamState& state) {
  return {{".square", &state.square_avg()},
          {".momentum", &state.momentum_buffer()},
          {".mean", &state.grad_avg()}};
}

// Calls `visit` with the optimiser's name, and a new state of its kind.
template <typename Visit>
void WithKindOf(const optim::Optimizer& optimizer, Visit visit) {
  if (dynamic_cast<const optim::AdamW*>(&optimizer) != nullptr)
    return visit("AdamW", optim::AdamWParamState());
  if (dynamic_cast<const optim::Adam*>(&optimizer) != nullptr)
    return visit("Adam", optim::AdamParamState());
  if (dynamic_cast<const optim::SGD*>(&optimizer) != nullptr)
    return visit("SGD", optim::SGDParamState());
  if (dynamic_cast<const optim::Adagrad*>(&optimizer) != nullptr)
    return visit("Adagrad", optim::AdagradParamState());
  TORCH_CHECK(dynamic_cast<const optim::RMSprop*>(&optimizer) != nullptr,
              "a checkpoint cannot hold the state of a ",
              c10::demangle(typeid(optimizer).name()),
              "; it takes SGD, Adam, AdamW, Adagrad and RMSprop");
  visit("RMSprop", optim::RMSpropParamState());
}

// Null if the optimiser leaves `weight` alone.
template <typename Optimizer>
auto* GroupOf(Optimizer& optimizer, const at::Tensor& weight) {
  auto& groups = optimizer.param_groups();
  const auto found = std::ranges::find_if(groups, [&](const auto& group) {
    return std::ranges::any_of(group.params(), [&](const at::Tensor& each) {
      return each.is_same(weight);
    });
  });
  return found == groups.end() ? nullptr : &*found;
}

std::map<std::string, at::Tensor> TensorsOf(const torch::nn::Module& layer) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& list : {layer.named_parameters(), layer.named_buffers()}) {
    for (const auto& each : list) {
      if (each.value().defined()) tensors[each.key()] = each.value();
    }
  }
  return tensors;
}

template <typename State>
void StoreState(State state, const std::string& name, TensorFile& file) {
  for (const auto& [ending, moment] : MomentsOf(state)) {
    if (moment->defined()) file.tensors[name + ending] = *moment;
  }
  if constexpr (requires { state.step(); })
    file.tensors[name + ".step"] = at::full({}, state.step(), at::kLong);
}

// Returns null for a weight that no step had reached.
template <typename State>
std::unique_ptr<State> RestoreState(State state, const std::string& name,
                                    const at::Tensor& weight,
                                    TensorFile& file) {
  bool has_any = false;
  for (const auto& [ending, moment] : MomentsOf(state)) {
    const at::Tensor& stored = file.tensors[name + ending];
    if (!stored.defined()) continue;
    TORCH_CHECK(stored.sizes() == weight.sizes(), name, ending,
                " is of another shape");
    *moment = stored.to(weight.options().requires_grad(false));
    has_any = true;
  }
  if constexpr (requires { state.step(); }) {
    const at::Tensor& step = file.tensors[name + ".step"];
    state.step(step.defined() ? step.item<int64_t>()
                              : std::stoll(file.metadata["step"]));
  }
  return has_any ? std::make_unique<State>(std::move(state)) : nullptr;
}

}  // namespace

TensorFile StoreLayer(const torch::nn::Module& layer,
                      const optim::Optimizer& optimizer) {
  TensorFile file = {.tensors = TensorsOf(layer)};
  WithKindOf(optimizer, [&]<typename State>(const char* kind, const State&) {
    file.metadata["optimizer"] = kind;
    for (const auto& each : layer.named_parameters()) {
      const auto* group = GroupOf(optimizer, each.value());
      if (group == nullptr) continue;
      file.tensors[each.key() + ".rate"] =
          at::full({}, group->options().get_lr(), at::kDouble);
      const auto found =
          optimizer.state().find(each.value().unsafeGetTensorImpl());
      if (found != optimizer.state().end())
        StoreState(static_cast<const State&>(*found->second), each.key(), file);
    }
  });
  return file;
}

void RestoreLayer(TensorFile file, const torch::nn::Module& layer,
                  optim::Optimizer& optimizer) {
  const c10::NoGradGuard no_grad;
  WithKindOf(optimizer, [&](const char* kind, const auto& blank) {
    const std::string& stored =
        file.metadata.emplace("optimizer", "AdamW").first->second;
    TORCH_CHECK(stored == kind, "it holds the state of ", stored,
                ", and the optimiser is ", kind);
    for (const auto& [name, tensor] : TensorsOf(layer)) {
      const at::Tensor& values = file.tensors[name];
      TORCH_CHECK(values.defined() && values.sizes() == tensor.sizes(), name,
                  " is missing or of another shape");
      tensor.copy_(values);
    }
    for (const auto& each : layer.named_parameters()) {
      auto* group = GroupOf(optimizer, each.value());
      if (group == nullptr) continue;
      if (const at::Tensor& rate = file.tensors[each.key() + ".rate"];
          rate.defined())
        group->options().set_lr(rate.template item<double>());
      void* const key = each.value().unsafeGetTensorImpl();
      if (auto state = RestoreState(blank, each.key(), each.value(), file)) {
        optimizer.state()[key] = std::move(state);
      } else if (stored != "Adagrad") {
        optimizer.state().erase(key);
      }
    }
  });
}

}  // namespace pipeloom::internal
