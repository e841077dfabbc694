#include "tests/torch_support/scenario.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <functional>
#include <mutex>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pipeloom/ir/status_macros.h"
#include "pipeloom/schedules/generate.h"
#include "tests/support/status.h"
#include "tests/torch_support/tensors.h"

namespace pipeloom::test {
namespace {

using Named = std::map<std::string, at::Tensor>;

constexpr double kLearningRate = 0.1;

at::Tensor Snapshot(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.detach().to(at::kCPU, false, true) : tensor;
}

std::string Key(int op, int replica, const std::string& what) {
  return absl::StrCat("op ", op, ", replica ", replica, ": ", what);
}

// Some stages of a model.
struct Model {
  Model(const Scenario& scenario, const std::vector<int>& indices,
        c10::Device device, bool share_tied) {
    Named shared;
    for (int index : indices) {
      StageBuilder builder(index, scenario.schedule.num_stages(), device,
                           share_tied ? &shared : nullptr);
      scenario.build(builder);
      stages.push_back(builder.stage);
      weights.merge(builder.weights);
    }
  }

  Tensors Distinct() const {
    std::set<const void*> seen;
    Tensors distinct;
    for (const auto& entry : weights) {
      if (seen.insert(entry.second.unsafeGetTensorImpl()).second)
        distinct.push_back(entry.second);
    }
    return distinct;
  }

  void Record(int op, int replica, const Op& spec, const StepResult& result,
              Named& values) const {
    if (result.loss.defined())
      values[Key(op, replica, "loss")] = Snapshot(result.loss).to(at::kDouble);
    if (result.grad_norm.defined())
      values[Key(op, replica, "norm")] = Snapshot(result.grad_norm);
    for (int index = 0; index < result.outputs.size(); ++index) {
      values[Key(op, replica, absl::StrCat("output ", index))] =
          Snapshot(result.outputs[index].at(0));
    }
    // Until they are reduced, gradients differ between replicas.
    if (!spec.options.reduce_gradients) return;
    for (const auto& [name, weight] : weights) {
      values[Key(op, replica, name)] = Snapshot(weight);
      values[Key(op, replica, name + ".grad")] = Snapshot(weight.grad());
    }
  }

  void Optimise() const {
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& weight : Distinct()) {
      if (weight.grad().defined())
        weight.add_(std::exchange(weight.mutable_grad(), {}), -kLearningRate);
    }
  }

  std::vector<Stage> stages;
  Named weights;
};

Batch ToDevice(Batch batch, c10::Device device) {
  for (Tensors* list : {&batch.inputs, &batch.targets}) {
    for (at::Tensor& tensor : *list) tensor = tensor.to(device, false, true);
  }
  for (auto& entry : batch.side)
    entry.second = entry.second.to(device, false, true);
  return batch;
}

absl::StatusOr<StepResult> RunOp(Executor& executor, const Op& op,
                                 int replica) {
  const c10::Device device = executor.transport().device();
  if (!op.batch.empty()) {
    const Batch batch = ToDevice(op.batch[replica], device);
    return op.evaluate ? executor.Evaluate(batch, op.options)
                       : executor.Step(batch, op.options);
  }
  std::vector<Batch> parts;
  for (const Batch& part : op.microbatches[replica])
    parts.push_back(ToDevice(part, device));
  return op.evaluate ? executor.EvaluateMicrobatches(parts, op.options)
                     : executor.StepMicrobatches(parts, op.options);
}

absl::Status RunRank(const Scenario& scenario, ExecutorOptions options,
                     int replica, Named& values) {
  const Model model(
      scenario,
      StagesOfRank(scenario.schedule.placement, options.transport->rank()),
      options.transport->device(), false);
  PIPELOOM_ASSIGN_OR_RETURN(
      const auto executor,
      Executor::Create(scenario.schedule, model.stages, std::move(options)));
  if (scenario.on_start) scenario.on_start(*executor);
  for (int index = 0; index < scenario.ops.size(); ++index) {
    const Op& op = scenario.ops[index];
    PIPELOOM_ASSIGN_OR_RETURN(const StepResult result,
                              RunOp(*executor, op, replica));
    if (scenario.on_result) scenario.on_result(*executor, index, result);
    model.Record(index, replica, op, result, values);
    if (op.optimise && !op.evaluate) model.Optimise();
  }
  return executor->Synchronize();
}

Tensors ForwardThroughAll(const Scenario& scenario, const Model& model,
                          StageContext context) {
  std::vector<Tensors> outputs;
  const StageGraph graph(scenario.schedule);
  for (const Stage& stage : model.stages) {
    Tensors inputs = stage.index == 0 ? context.batch->inputs : Tensors();
    for (int producer : graph.producers(stage.index)) {
      const auto& routes = model.stages[producer].routes;
      const Tensors& all = outputs[producer];
      if (!routes.contains(stage.index)) {
        inputs.insert(inputs.end(), all.begin(), all.end());
        continue;
      }
      for (int position : routes.at(stage.index))
        inputs.push_back(all[position]);
    }
    // As between ranks, an edit in place stays within its stage.
    for (at::Tensor& input : inputs)
      input = input.defined() ? input.clone() : input;
    context.stage = stage.index;
    outputs.push_back(stage.forward(inputs, context));
  }
  return outputs.back();
}

// A whole batch is not split, unless the result is defined by its microbatches.
std::vector<Batch> PartsOf(const Scenario& scenario, const Op& op,
                           int replica) {
  if (op.batch.empty()) return op.microbatches[replica];
  if (scenario.options.reduction != Reduction::kMicrobatchMean &&
      !op.options.return_outputs)
    return {op.batch[replica]};
  return Must(
      SplitBatch(op.batch[replica], scenario.schedule.num_microbatches));
}

// `share` is this replica's part in the gradient.
StepResult RunUnpipelinedOp(const Scenario& scenario, const Model& model,
                            int index, int replica, double share) {
  const Op& op = scenario.ops[index];
  const bool training = !op.evaluate && HasBackward(scenario.schedule);
  const c10::AutoGradMode grad_mode(training);
  const std::vector<Batch> parts = PartsOf(scenario, op, replica);
  const bool by_elements = scenario.options.reduction == Reduction::kAuto;
  const auto size_of = [&](const Batch& part) {
    return static_cast<double>(by_elements && !part.targets.empty()
                                   ? part.targets[0].numel()
                                   : part.inputs[0].size(0));
  };
  double total = 0;
  for (const Batch& part : parts) total += size_of(part);
  StepResult result;
  for (int number = 0; number < parts.size(); ++number) {
    const Batch& part = parts[number];
    double weight = 1 / op.options.token_count.value_or(1);
    if (scenario.options.reduction == Reduction::kMean || by_elements)
      weight = size_of(part) / total;
    if (scenario.options.reduction == Reduction::kMicrobatchMean)
      weight = 1.0 / static_cast<double>(parts.size());
    const StageContext context = {
        .stage = scenario.schedule.num_stages() - 1,
        .microbatch = number,
        .step = index,
        .training = training,
        .loss_weight = weight * share * op.options.loss_scale,
        .batch = &part};
    const Tensors outputs = ForwardThroughAll(scenario, model, context);
    if (op.options.return_outputs) result.outputs.push_back(outputs);
    if (part.targets.empty() && !training) continue;
    const at::Tensor loss =
        scenario.options.loss(outputs, part.targets, context) * weight;
    result.loss = number == 0 ? loss : result.loss + loss;
  }
  if (training && result.loss.requires_grad())
    (result.loss * (share * op.options.loss_scale)).backward();
  return result;
}

at::Tensor Clip(const Model& model, const StepOptions& options) {
  double squares = 0;
  for (const at::Tensor& weight : model.Distinct()) {
    if (weight.grad().defined())
      squares += weight.grad().square().sum().item<double>();
  }
  const double norm = std::sqrt(squares) / options.loss_scale;
  for (const at::Tensor& weight : model.Distinct()) {
    if (weight.grad().defined())
      weight.grad().mul_(std::min(1.0, *options.max_grad_norm / (norm + 1e-6)));
  }
  return at::full({}, norm, at::kDouble);
}

// Trains one model on the data of all `replicas`.
void RunUnpipelinedGroup(const Scenario& scenario,
                         const std::vector<int>& replicas, Named& values) {
  std::vector<int> indices(scenario.schedule.num_stages());
  std::iota(indices.begin(), indices.end(), 0);
  const Model model(scenario, indices, at::kCPU, true);
  const double share = 1.0 / static_cast<double>(replicas.size());
  for (int index = 0; index < scenario.ops.size(); ++index) {
    const Op& op = scenario.ops[index];
    std::map<int, StepResult> results;
    for (int replica : replicas)
      results[replica] =
          RunUnpipelinedOp(scenario, model, index, replica, share);
    const at::Tensor norm =
        op.options.max_grad_norm ? Clip(model, op.options) : at::Tensor();
    at::Tensor mean_loss = at::zeros({}, at::kDouble);
    for (const auto& entry : results) {
      if (scenario.options.share_loss)
        mean_loss += entry.second.loss.detach() * share;
    }
    for (auto& [replica, result] : results) {
      result.grad_norm = norm;
      if (scenario.options.share_loss) result.loss = mean_loss;
      model.Record(index, replica, op, result, values);
    }
    if (op.optimise && !op.evaluate) model.Optimise();
  }
}

// first, first + stride, ...
std::vector<int> Ranks(int first, int stride, int count) {
  std::vector<int> ranks(count);
  for (int index = 0; index < count; ++index)
    ranks[index] = first + index * stride;
  return ranks;
}

}  // namespace

at::Tensor Random(const std::string& name, at::IntArrayRef sizes) {
  return at::randn(
      sizes, at::detail::createCPUGenerator(std::hash<std::string>()(name)),
      at::kDouble);
}

at::Tensor StageBuilder::Weight(const std::string& name, at::IntArrayRef sizes,
                                c10::ScalarType dtype) {
  const std::string key = absl::StrCat(index(), ".", name);
  stage.parameters.push_back(
      (Random(key, sizes) * 0.6).to(device_, dtype).set_requires_grad(true));
  return weights[key] = stage.parameters.back();
}

at::Tensor StageBuilder::Tied(const std::string& name, at::IntArrayRef sizes) {
  at::Tensor weight =
      (Random(name, sizes) * 0.6).to(device_).set_requires_grad(true);
  if (shared_ != nullptr) weight = shared_->emplace(name, weight).first->second;
  stage.tied[name] = weight;
  return weights[absl::StrCat(index(), ".", name)] = weight;
}

void DenseStage(StageBuilder& builder) {
  builder.stage.forward =
      [w = builder.Weight(), b = builder.Weight("b", {kWidth})](
          const at::Tensor& x) { return at::linear(x, w, b).tanh(); };
}

at::Tensor MeanSquaredError(const at::Tensor& output,
                            const at::Tensor& target) {
  return (output - target).square().mean();
}

Batch RandomBatch(const std::string& name, std::vector<int64_t> sizes) {
  sizes.push_back(kWidth);
  return {{Random(name + " input", sizes)}, {Random(name + " target", sizes)}};
}

std::vector<Op> ThreeSteps(int64_t rows, int replicas) {
  std::vector<Op> ops(3);
  for (int step = 0; step < ops.size(); ++step) {
    for (int replica = 0; replica < replicas; ++replica)
      ops[step].batch.push_back(RandomBatch(Key(step, replica, ""), {rows}));
  }
  return ops;
}

Scenario DefaultScenario(const std::string& schedule) {
  Scenario scenario = {.schedule = Must(LoadSchedule(schedule))};
  scenario.ops = ThreeSteps(2 * scenario.schedule.num_microbatches);
  return scenario;
}

Outcome RunPipelined(const Scenario& scenario, const Cluster& cluster) {
  const int ranks = scenario.schedule.num_ranks();
  const int replicas = scenario.replicas;
  std::vector<ExecutorOptions> options(ranks * replicas, scenario.options);
  for (int replica = 0; replica < replicas; ++replica) {
    const Transports ends = cluster.make_group(Ranks(replica, replicas, ranks));
    for (int rank = 0; rank < ranks; ++rank)
      options[rank * replicas + replica].transport = ends[rank];
  }
  for (int rank = 0; replicas > 1 && scenario.data_parallel && rank < ranks;
       ++rank) {
    const Transports ends =
        cluster.make_group(Ranks(rank * replicas, 1, replicas));
    for (int replica = 0; replica < replicas; ++replica)
      options[rank * replicas + replica].data_parallel = ends[replica];
  }
  Outcome outcome = {.statuses = std::vector<absl::Status>(options.size())};
  std::mutex mutex;
  OnThreads(static_cast<int>(options.size()), [&](int rank) {
    Named values;
    outcome.statuses[rank] =
        RunRank(scenario, std::move(options[rank]), rank % replicas, values);
    const std::lock_guard lock(mutex);
    for (const auto& [key, value] : values) {
      // What several ranks report, they must report alike.
      EXPECT_TRUE(
          Near(outcome.values.emplace(key, value).first->second, value, 0))
          << key;
    }
  });
  return outcome;
}

Outcome RunUnpipelined(const Scenario& scenario) {
  Outcome outcome;
  if (scenario.data_parallel) {
    RunUnpipelinedGroup(scenario, Ranks(0, 1, scenario.replicas),
                        outcome.values);
  } else {
    for (int replica = 0; replica < scenario.replicas; ++replica)
      RunUnpipelinedGroup(scenario, {replica}, outcome.values);
  }
  return outcome;
}

testing::AssertionResult Agree(const Outcome& actual, const Outcome& expected,
                               double tolerance) {
  for (const Outcome* outcome : {&actual, &expected}) {
    for (const absl::Status& status : outcome->statuses) {
      if (!status.ok()) return testing::AssertionFailure() << status;
    }
  }
  if (expected.values.empty() ||
      actual.values.size() != expected.values.size()) {
    return testing::AssertionFailure()
           << actual.values.size() << " values, not " << expected.values.size();
  }
  for (const auto& [key, value] : expected.values) {
    if (auto near = Near(actual.values.at(key), value, tolerance); !near)
      return near << ", at " << key;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult MatchesUnpipelined(const Scenario& scenario,
                                            const Cluster& cluster,
                                            double tolerance) {
  testing::AssertionResult result = Agree(RunPipelined(scenario, cluster),
                                          RunUnpipelined(scenario), tolerance);
  if (const absl::Status status = cluster.check(); !status.ok())
    result = testing::AssertionFailure() << status << "\n" << result.message();
  return result << " (" << scenario.schedule.name << ")";
}

}  // namespace pipeloom::test
