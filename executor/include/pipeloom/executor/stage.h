// A trainer's piece of the model, and its loss.

#ifndef PIPELOOM_EXECUTOR_STAGE_H_
#define PIPELOOM_EXECUTOR_STAGE_H_

#include <c10/core/Scalar.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "pipeloom/executor/batch.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom {

namespace internal {
class Extras;
class Understudy;
class Weigher;
}  // namespace internal

// A number that is worked out when it is read, as that may take a wait for the
// device. Read it only while its stage or loss runs. Reading throws on a rank
// that cannot know it, which fails the step.
class LossWeight {
 public:
  // NOLINTBEGIN(google-explicit-constructor): it stands in for a double.
  LossWeight(double value = 1) : value_(value) {}
  operator double() const;
  operator c10::Scalar() const { return operator double(); }
  // NOLINTEND(google-explicit-constructor)
  LossWeight(internal::Weigher& weigher, int microbatch)
      : weigher_(&weigher), microbatch_(microbatch) {}

  // For a log: the value as it stands, if the host has it.
  std::optional<double> Peek() const;

 private:
  double value_ = 1;
  internal::Weigher* weigher_ = nullptr;
  int microbatch_ = 0;
};

// How the microbatches' values of a metric make the step's. The last is for a
// loss function, which is then tried to find out.
enum class MetricReduction { kMean, kSum, kAuto };

// How the microbatches' values of an added loss make the step's.
enum class AddedReduction {
  // They are weighed as the loss function's are.
  kLoss,
  // Each is a mean over its rows.
  kMean,
  kSum,
  // kLoss if the executor has been given its Reduction. Otherwise kMean, and
  // the step fails unless the term's graph bears that out.
  kAuto,
};

// Tells a stage or a loss what it is being called for.
struct StageContext {
  int stage = 0;
  int microbatch = 0;
  int64_t step = 0;
  // False in Evaluate().
  bool training = true;
  // True when a forward is being repeated for its backward, and when a stage or
  // a loss function is tried on two microbatches at once.
  bool recomputing = false;
  // The factor by which the backward multiplies this microbatch's loss. Code
  // that calls backward() itself, or makes up a gradient, needs it.
  LossWeight loss_weight;
  const Batch* batch = nullptr;
  // A stage may label its outputs, by position, with short texts. Those travel
  // as part of the shapes, so its consumers can read them without asking the
  // device. `input_labels` is empty, or has an entry for each input.
  absl::Span<const std::string> input_labels;
  std::vector<std::string>* output_labels = nullptr;
  internal::Extras* extras = nullptr;
  const std::function<void(int)>* on_layer = nullptr;

  // Says that the model's layer of that number begins here. The random numbers
  // from now on depend on it in place of the stage, and so not on the split.
  void BeginLayer(int layer) const {
    if (on_layer != nullptr) (*on_layer)(layer);
  }

  // This microbatch's side input of that name. Throws if there is none, which
  // fails the step.
  const at::Tensor& side(std::string_view name) const;

  // Adds one number, such as a router's balance loss, to this microbatch's
  // loss. It gets the step's scale.
  void AddLoss(const at::Tensor& loss,
               AddedReduction reduction = AddedReduction::kAuto) const;
  // Adds one number to this microbatch's value of StepResult::metrics[name].
  // A mean weighs the microbatches as the loss does.
  void Report(std::string_view name, const at::Tensor& value,
              MetricReduction reduction = MetricReduction::kMean) const;
};

// That of the action that is running, on any thread of its backward too, or
// null. A backward has `recomputing` set, and ignores AddLoss() and Report().
const StageContext* CurrentStageContext();

namespace internal {
// Returns the only tensor of `tensors`, or throws an error about `what`.
const at::Tensor& Only(const Tensors& tensors, const char* what);
inline Tensors AsTensors(Tensors tensors) { return tensors; }
inline Tensors AsTensors(at::Tensor tensor) { return {std::move(tensor)}; }

// A torch::nn module's holder, or a shared pointer to one.
template <typename T>
concept ModulePointer = requires(T& module) {
  module->parameters();
  module->buffers();
};
}  // namespace internal

// Any callable that takes a Tensor or Tensors, optionally followed by a
// StageContext, and returns a Tensor or Tensors. It may throw. Or a torch::nn
// module whose forward() does, and whose weights and buffers are then known.
//
// The inputs are the previous stage's outputs, then those of each skip
// connection in the order of their sources.
class StageFunction {
 public:
  StageFunction() = default;
  template <typename F>
    requires(!std::same_as<F, StageFunction> && !internal::ModulePointer<F>)
  StageFunction(F f)  // NOLINT(google-explicit-constructor)
      : call_([f = std::move(f)](const Tensors& in,
                                 const StageContext& context) mutable {
          using internal::AsTensors;
          using Context = const StageContext&;
          if constexpr (std::is_invocable_v<F&, const at::Tensor&>) {
            return AsTensors(f(internal::Only(in, "input")));
          } else if constexpr (std::is_invocable_v<F&, const at::Tensor&,
                                                   Context>) {
            return AsTensors(f(internal::Only(in, "input"), context));
          } else if constexpr (std::is_invocable_v<F&, const Tensors&>) {
            return AsTensors(f(in));
          } else {
            return AsTensors(f(in, context));
          }
        }) {}

  template <internal::ModulePointer Module>
  StageFunction(const Module& module)  // NOLINT(google-explicit-constructor)
      : call_([module = Module(module)](const Tensors& in,
                                        const StageContext& context) mutable {
          using internal::AsTensors;
          if constexpr (requires { module->forward(in[0]); }) {
            return AsTensors(module->forward(internal::Only(in, "input")));
          } else if constexpr (requires { module->forward(in[0], context); }) {
            return AsTensors(
                module->forward(internal::Only(in, "input"), context));
          } else if constexpr (requires { module->forward(in); }) {
            return AsTensors(module->forward(in));
          } else {
            return AsTensors(module->forward(in, context));
          }
        }),
        state_([module] {
          return std::pair(module->parameters(), module->buffers());
        }) {}

  explicit operator bool() const { return call_ != nullptr; }
  Tensors operator()(const Tensors& inputs, const StageContext& context) const {
    return call_(inputs, context);
  }
  // A module's parameters and buffers.
  std::pair<Tensors, Tensors> State() const {
    return state_ ? state_() : std::pair<Tensors, Tensors>();
  }

 private:
  std::function<Tensors(const Tensors&, const StageContext&)> call_;
  std::function<std::pair<Tensors, Tensors>()> state_;
};

// Any callable that returns one microbatch's loss, as one number, from
// (Tensor output, Tensor target), (Tensors outputs, Tensors targets), or the
// latter and a StageContext. It may throw.
class LossFunction {
 public:
  LossFunction() = default;
  template <typename F>
    requires(!std::same_as<F, LossFunction>)
  LossFunction(F f)  // NOLINT(google-explicit-constructor)
      : call_([f = std::move(f)](
                  const Tensors& outputs, const Tensors& targets,
                  const StageContext& context) mutable -> at::Tensor {
          if constexpr (std::is_invocable_v<F&, const at::Tensor&,
                                            const at::Tensor&>) {
            return f(internal::Only(outputs, "output"),
                     internal::Only(targets, "target"));
          } else if constexpr (std::is_invocable_v<F&, const Tensors&,
                                                   const Tensors&>) {
            return f(outputs, targets);
          } else {
            return f(outputs, targets, context);
          }
        }) {}

  explicit operator bool() const { return call_ != nullptr; }
  at::Tensor operator()(const Tensors& outputs, const Tensors& targets,
                        const StageContext& context) const {
    return call_(outputs, targets, context);
  }

 private:
  std::function<at::Tensor(const Tensors&, const Tensors&, const StageContext&)>
      call_;
};

struct Stage {
  // Its number in the schedule.
  int index = 0;
  StageFunction forward;
  // The weights that start from replica 0's, and are averaged as soon as the
  // stage has finished. Frozen ones may be listed. Any other weight that a
  // backward reaches is found, and is clipped and averaged too. If `forward` is
  // a module, its own are the default here and in `buffers`.
  Tensors parameters;
  // Copies of weights that other stages hold too, under a name that they all
  // use. Each copy starts from the earliest stage's value and gets the sum of
  // all their gradients.
  std::map<std::string, at::Tensor> tied;
  // For a stage that this one feeds, the positions of the outputs that go
  // there. A stage that is not listed gets them all.
  std::map<int, std::vector<int>> routes;
  // Keep only the inputs of each forward, and repeat it once for the backward
  // with the same random numbers. A repeat that gives other outputs fails the
  // step.
  bool recompute = false;

  // Optional. Called for the schedule's UNSHARD and RESHARD.
  std::function<void()> unshard;
  std::function<void()> reshard;
  // Optional. Called for REDUCE_GRAD, to start the trainer's own reduction. The
  // function that it returns, if any, is called at the step's end to join it.
  std::function<std::function<void()>()> reduce_grad;

  // State that a forward may change, such as batch-norm statistics. It starts
  // from replica 0's, and a recomputation leaves it as it is.
  Tensors buffers;

  // Python's way to run it in a trial.
  std::shared_ptr<internal::Understudy> understudy;
};

namespace internal {
// Fills in the lists that a module knows.
inline void ListModuleState(Stage& stage) {
  auto [parameters, buffers] = stage.forward.State();
  if (stage.parameters.empty()) stage.parameters = std::move(parameters);
  if (stage.buffers.empty()) stage.buffers = std::move(buffers);
}
}  // namespace internal

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_STAGE_H_
