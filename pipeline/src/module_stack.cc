#include "pipeline/src/module_stack.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeline/src/rows.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/pipeline/checksum.h"
#include "support/strings.h"

namespace pipeloom::internal {
namespace {

using torch::nn::AnyModule;

// On the first output of a layer that has returned Tensors.
constexpr char kListLabel[] = "list";

// Puts the generators back at its end. Ranks that are threads take turns.
class GeneratorScope {
 public:
  explicit GeneratorScope(c10::Device device)
      : lock_(Mutex()),
        generators_{at::globalContext().defaultGenerator(at::kCPU),
                    at::globalContext().defaultGenerator(device)},
        before_(Get()) {}
  ~GeneratorScope() {
    IgnoringErrors([&] { Set(before_); });
  }
  GeneratorScope(const GeneratorScope&) = delete;
  GeneratorScope& operator=(const GeneratorScope&) = delete;

  Tensors Get() const {
    return {generators_[0].get_state(), generators_[1].get_state()};
  }
  void Set(const Tensors& states) {
    for (const int index : {0, 1}) generators_[index].set_state(states[index]);
  }

 private:
  static std::mutex& Mutex() {
    static auto* const mutex = new std::mutex;
    return *mutex;
  }

  const std::lock_guard<std::mutex> lock_;
  std::vector<at::Generator> generators_;
  const Tensors before_;
};

Tensors StateOf(const AnyModule& layer) {
  Tensors state = layer.ptr()->parameters();
  for (const at::Tensor& buffer : layer.ptr()->buffers())
    state.push_back(buffer);
  std::erase_if(state, [](const at::Tensor& each) { return !each.defined(); });
  return state;
}

// Nothing for later rows of a weight.
std::string DescribeWhole(int layer, const std::string& name,
                          const at::Tensor& weight) {
  const std::optional<RowsOfWhole> rows = ParseRows(name);
  if (rows && rows->begin > 0) return "";
  std::vector<int64_t> sizes = weight.sizes().vec();
  if (rows) sizes.at(0) = rows->total;
  return absl::StrCat(layer, rows ? rows->whole : name,
                      absl::StrJoin(sizes, ","), ";");
}

void Move(const at::Tensor& tensor, c10::Device device) {
  const c10::NoGradGuard no_grad;
  if (tensor.device() != device) tensor.set_data(tensor.to(device));
}

torch::nn::AnyValue Call(AnyModule& layer, Tensors& in, bool as_list) {
  if (as_list || in.size() > 3) return layer.any_forward(std::move(in));
  if (in.empty()) return layer.any_forward();
  if (in.size() == 1) return layer.any_forward(std::move(in[0]));
  if (in.size() == 2) return layer.any_forward(in[0], in[1]);
  return layer.any_forward(in[0], in[1], in[2]);
}

Tensors RunLayers(Layers& layers, Tensors values, const StageContext& context) {
  bool is_list = !context.input_labels.empty();
  for (auto& [number, layer] : layers) {
    context.BeginLayer(number);
    torch::nn::AnyValue result = Call(layer, values, is_list);
    is_list = result.try_get<Tensors>() != nullptr;
    TORCH_CHECK(is_list || result.try_get<at::Tensor>() != nullptr, "layer ",
                number, " returns a ", c10::demangle(result.type_info().name()),
                ", and only a Tensor or a std::vector of them can pass between "
                "ranks; join it with the next layer");
    values =
        is_list ? result.get<Tensors>() : Tensors{result.get<at::Tensor>()};
  }
  if (is_list) *context.output_labels = {kListLabel};
  return values;
}

}  // namespace

ModuleStack::ModuleStack(std::vector<std::string> names,
                         const std::function<AnyModule(int)>& make,
                         c10::Device device)
    : names_(std::move(names)),
      make_(make),
      device_(device),
      tied_(names_.size()) {
  struct FirstUse {
    // It keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight;
    int layer;
    std::string name;
  };
  std::map<const void*, FirstUse> seen;
  std::string sizes;
  const GeneratorScope generators(device);
  for (int layer = 0; layer < names_.size(); ++layer) {
    states_.push_back(generators.Get());
    const AnyModule module = make(layer);
    TORCH_CHECK(!module.is_empty(), "layer ", layer, " is an empty AnyModule");
    stored_as_.push_back(
        layer == 0 ? 0 : stored_as_.back() + !ContinuesRows(*module.ptr()));
    for (const auto& each : module.ptr()->named_parameters()) {
      const at::Tensor& weight = each.value();
      if (!weight.defined()) continue;
      sizes += DescribeWhole(stored_as_.back(), each.key(), weight);
      const FirstUse& first =
          seen.emplace(
                  weight.unsafeGetTensorImpl(),
                  FirstUse{decltype(FirstUse::weight)(weight.getIntrusivePtr()),
                           layer, each.key()})
              .first->second;
      if (first.layer == layer) continue;
      const std::string name = NameOf(first.layer, first.name);
      tied_[first.layer][first.name] = tied_[layer][each.key()] = name;
    }
  }
  description_ = absl::StrCat(
      Count(stored_as_.empty() ? 0 : stored_as_.back() + 1, "layer", "layers"),
      " with the digest ", Checksum(sizes));
}

std::string ModuleStack::NameOf(int layer, const std::string& weight) const {
  const auto found = tied_[layer].find(weight);
  return found != tied_[layer].end() ? found->second
                                     : names_[layer] + "." + weight;
}

AnyModule ModuleStack::Make(int layer) const {
  GeneratorScope generators(device_);
  generators.Set(states_[layer]);
  return make_(layer);
}

Stage ModuleStack::StageOf(int index, const Layers& layers) const {
  Stage stage = {.index = index};
  stage.forward = [layers = layers](const Tensors& inputs,
                                    const StageContext& context) mutable {
    return RunLayers(layers, inputs, context);
  };
  std::set<std::string> elsewhere;
  for (int other = 0; other < tied_.size(); ++other) {
    for (const auto& entry : tied_[other]) {
      if (!layers.contains(other)) elsewhere.insert(entry.second);
    }
  }
  for (const auto& [number, layer] : layers) {
    for (const at::Tensor& tensor : StateOf(layer)) Move(tensor, device_);
    for (const auto& each : layer.ptr()->named_parameters()) {
      if (each.value().defined()) stage.parameters.push_back(each.value());
      const std::string name = NameOf(number, each.key());
      if (elsewhere.contains(name)) stage.tied[name] = each.value();
    }
    for (const at::Tensor& buffer : layer.ptr()->buffers()) {
      if (buffer.defined()) stage.buffers.push_back(buffer);
    }
  }
  return stage;
}

Stage ModuleStack::Lend(int layer) const {
  const AnyModule module = Make(layer);
  std::vector<std::pair<at::Tensor, c10::Device>> homes;
  for (const at::Tensor& tensor : StateOf(module))
    homes.emplace_back(tensor, tensor.device());
  const std::shared_ptr<void> loan(nullptr, [homes](void*) {
    for (const auto& home : homes)
      IgnoringErrors([&] { Move(home.first, home.second); });
  });
  Stage stage = StageOf(layer, {{layer, module}});
  stage.forward = [loan, forward = stage.forward](const Tensors& inputs,
                                                  const StageContext& context) {
    return forward(inputs, context);
  };
  return stage;
}

Stage ModuleStack::Take(int index, const LayerRange& range,
                        Layers& held) const {
  Layers layers;
  for (int layer = range.begin; layer < range.end; ++layer)
    held[layer] = layers[layer] = Make(layer);
  Stage stage = StageOf(index, layers);
  stage.recompute = range.recompute;
  return stage;
}

}  // namespace pipeloom::internal
