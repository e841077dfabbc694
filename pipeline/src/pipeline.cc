#include "pipeloom/pipeline/pipeline.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <iostream>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeline/src/checkpointer.h"
#include "pipeline/src/module_stack.h"
#include "pipeloom/executor/catch.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/pipeline/choose.h"

namespace pipeloom {
namespace {

template <typename Visit>
void ForEachTensor(Batch& batch, Visit visit) {
  for (Tensors* list : {&batch.inputs, &batch.targets}) {
    for (at::Tensor& tensor : *list) {
      if (tensor.defined()) visit(tensor);
    }
  }
  for (auto& entry : batch.side) {
    if (entry.second.defined()) visit(entry.second);
  }
}

Batch OnDevice(Batch batch, c10::Device device) {
  ForEachTensor(batch, [&](at::Tensor& tensor) { tensor = tensor.to(device); });
  return batch;
}

c10::Device DeviceOf(const Transport* transport, const Batch& example,
                     const ExecutorOptions& options) {
  if (transport != nullptr) return transport->device();
  if (options.data_parallel) return options.data_parallel->device();
  return example.inputs.empty() || !example.inputs[0].defined()
             ? at::kCPU
             : example.inputs[0].device();
}

ChoiceOptions ForChoosing(const PipelineOptions& options, c10::Device device) {
  const auto make_optimizer = [make =
                                   options.optimizer](const Tensors& weights) {
    const std::shared_ptr<torch::optim::Optimizer> optimizer =
        make ? make(weights) : std::make_unique<torch::optim::AdamW>(weights);
    return [optimizer] { optimizer->step(); };
  };
  return {options.microbatches,
          options.memory,
          options.seconds,
          options.schedule,
          options.split,
          options.choice,
          {.device = device,
           .make_optimizer = make_optimizer,
           .sum_in_float32 = options.executor.sum_in_float32,
           .tries_loss = options.executor.reduction == Reduction::kAuto},
          options.on_progress,
          options.offload,
          options.executor.max_host_memory};
}

absl::StatusOr<LayerChain> ChainOf(const internal::ModuleStack& stack,
                                   Batch example, const LossFunction& loss,
                                   const ChoiceOptions& options) {
  PIPELOOM_ASSIGN_OR_RETURN(const int microbatches, MicrobatchesOf(options));
  PIPELOOM_ASSIGN_OR_RETURN(const std::vector<Batch> parts,
                            SplitBatch(example, microbatches));
  LayerChain chain = {stack.names(),
                      [&stack](int layer) { return stack.Lend(layer); },
                      OnDevice(parts[0], options.profile.device), loss};
  ForEachTensor(example, [&](const at::Tensor& tensor) {
    chain.other_bytes += static_cast<double>(tensor.nbytes());
  });
  return chain;
}

}  // namespace

struct Pipeline::State {
  absl::Status Start(std::vector<std::string> names, const LayerMaker& make,
                     const Batch& example, PipelineOptions& options);
  std::vector<Stage> TakeStages(const internal::ModuleStack& stack);

  c10::Device device = at::kCPU;
  std::unique_ptr<Company> company;
  Choice choice;
  internal::Layers layers;
  torch::OrderedDict<std::string, at::Tensor> weights;
  std::unique_ptr<Executor> executor;
  std::unique_ptr<internal::Checkpointer> checkpointer;
};

std::vector<Stage> Pipeline::State::TakeStages(
    const internal::ModuleStack& stack) {
  std::vector<Stage> stages;
  for (const int index :
       StagesOfRank(choice.schedule.placement, company->rank())) {
    stages.push_back(stack.Take(index, choice.split.stages[index], layers));
    // A chain has nothing to send over a schedule's skip connections.
    for (const Skip& skip : choice.schedule.skips) {
      if (skip.source == index) stages.back().routes[skip.destination] = {};
    }
  }
  for (const auto& [number, layer] : layers) {
    for (const auto& each : layer.ptr()->named_parameters()) {
      const auto is_it = [&](const auto& known) {
        return known.value().is_same(each.value());
      };
      if (each.value().defined() && std::ranges::none_of(weights, is_it))
        weights.insert(stack.NameOf(number, each.key()), each.value());
    }
  }
  return stages;
}

absl::Status Pipeline::State::Start(std::vector<std::string> names,
                                    const LayerMaker& make,
                                    const Batch& example,
                                    PipelineOptions& options) {
  ExecutorOptions& settings = options.executor;
  const c10::DeviceGuard on_device(device);
  PIPELOOM_ASSIGN_OR_RETURN(
      company,
      Company::Create(settings.transport, settings.data_parallel,
                      std::max(settings.timeout, settings.first_step_timeout)));
  const ChoiceOptions choosing = ForChoosing(options, device);
  std::optional<internal::ModuleStack> stack;
  LayerChain chain;
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::vector<std::string> seeds,
      company->Gather(Catching([&]() -> absl::StatusOr<std::string> {
        stack.emplace(std::move(names), make, device);
        PIPELOOM_ASSIGN_OR_RETURN(
            chain, ChainOf(*stack, example, settings.loss, choosing));
        return absl::StrCat(settings.seed.value_or(
            at::globalContext().defaultGenerator(at::kCPU).current_seed()));
      })));
  PIPELOOM_ASSIGN_OR_RETURN(choice, Choose(chain, choosing, *company));

  std::vector<Stage> stages;
  PIPELOOM_RETURN_IF_ERROR(company->Agree(Catching([&] {
    stages = TakeStages(*stack);
    return absl::OkStatus();
  })));
  const uint64_t seed = std::stoull(seeds[0]);
  settings.seed = options.seeded ? std::optional(seed) : std::nullopt;
  settings.shapes = Shapes::kDynamic;
  settings.share_loss = true;
  settings.check_ties = false;
  if (choice.layers) {
    PIPELOOM_ASSIGN_OR_RETURN(settings.costs, CostsOf(choice));
  }
  PIPELOOM_ASSIGN_OR_RETURN(
      executor, Executor::Create(choice.schedule, std::move(stages), settings));
  checkpointer = std::make_unique<internal::Checkpointer>(
      layers, stack->stored_as(), stack->description(), seed, *company,
      *executor, options.on_progress);
  return absl::OkStatus();
}

void PrintProgress(const std::string& text) { std::cerr << text + "\n"; }

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(
    const torch::nn::Sequential& model, const Batch& example, LossFunction loss,
    std::shared_ptr<Transport> transport, PipelineOptions options) {
  if (model.is_empty()) return absl::InvalidArgumentError("the model is null");
  return Create(
      model->named_children().keys(),
      [&](int layer) { return *(model->begin() + layer); }, example,
      std::move(loss), std::move(transport), std::move(options));
}

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(
    int num_layers, const LayerMaker& make, const Batch& example,
    LossFunction loss, std::shared_ptr<Transport> transport,
    PipelineOptions options) {
  std::vector<std::string> names(std::max(num_layers, 0));
  for (int layer = 0; layer < num_layers; ++layer)
    names[layer] = absl::StrCat(layer);
  return Create(std::move(names), make, example, std::move(loss),
                std::move(transport), std::move(options));
}

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(
    std::vector<std::string> names, const LayerMaker& make,
    const Batch& example, LossFunction loss,
    std::shared_ptr<Transport> transport, PipelineOptions options) {
  return Catching([&]() -> absl::StatusOr<std::unique_ptr<Pipeline>> {
    auto state = std::make_unique<State>();
    state->device = DeviceOf(transport.get(), example, options.executor);
    options.executor.loss = std::move(loss);
    options.executor.transport = std::move(transport);
    PIPELOOM_RETURN_IF_ERROR(
        state->Start(std::move(names), make, example, options));
    return std::unique_ptr<Pipeline>(new Pipeline(std::move(state)));
  });
}

Pipeline::Pipeline(std::unique_ptr<State> state) : state_(std::move(state)) {}
Pipeline::~Pipeline() = default;

absl::StatusOr<StepResult> Pipeline::Step(const Batch& batch,
                                          const StepOptions& options) {
  return Catching([&] {
    return state_->executor->Step(OnDevice(batch, state_->device), options);
  });
}

absl::StatusOr<StepResult> Pipeline::Evaluate(const Batch& batch,
                                              const StepOptions& options) {
  return Catching([&] {
    // Parents come first, since train() sets the children too.
    std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
    for (const auto& [number, layer] : state_->layers) {
      for (const auto& module : layer.ptr()->modules())
        modes.emplace_back(module, module->is_training());
    }
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [module, training] : modes) module->train(training);
    });
    for (const auto& [number, layer] : state_->layers) layer.ptr()->eval();
    return state_->executor->Evaluate(OnDevice(batch, state_->device), options);
  });
}

torch::OrderedDict<std::string, at::Tensor> Pipeline::named_parameters() const {
  return state_->weights;
}

absl::Status Pipeline::Save(const std::string& folder,
                            const torch::optim::Optimizer& optimizer,
                            const CheckpointOptions& options) {
  return state_->checkpointer->Save(folder, optimizer, options);
}

absl::StatusOr<LoadedCheckpoint> Pipeline::Load(
    const std::string& folder, torch::optim::Optimizer& optimizer,
    const CheckpointOptions& options) {
  return state_->checkpointer->Load(folder, optimizer, options);
}

absl::Status Pipeline::Claim(const std::string& folder) {
  return state_->checkpointer->Claim(folder).status();
}

const Choice& Pipeline::choice() const { return state_->choice; }
Executor& Pipeline::executor() { return *state_->executor; }

}  // namespace pipeloom
