#include "executor/src/run/stage_runner.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "executor/src/run/layout.h"
#include "executor/src/run/random_scope.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

bool NeedsGradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

// Replaces each tensor that needs a gradient with its alias on `tape`.
void WatchAll(Tape& tape, Tensors& tensors,
              c10::SmallVectorImpl<bool>& watched) {
  watched.clear();
  for (at::Tensor& tensor : tensors) {
    watched.push_back(NeedsGradient(tensor));
    if (watched.back()) tensor = tape.Watch(tensor);
  }
}

// From one gradient for each watched tensor to one for each tensor.
Tensors Spread(Tensors gradients, const c10::SmallVectorImpl<bool>& watched) {
  if (gradients.size() == watched.size()) return gradients;
  Tensors spread(watched.size());
  auto next = gradients.begin();
  for (int position = 0; position < watched.size(); ++position) {
    if (watched[position]) spread[position] = std::move(*next++);
  }
  return spread;
}

// The same data, and the same need for a gradient, with no graph behind it.
at::Tensor Cut(const at::Tensor& tensor) {
  return NeedsGradient(tensor) ? tensor.detach().set_requires_grad(true)
                               : tensor;
}

// Under the caller's autocast, the backward's own products would be cast too.
c10::impl::ExcludeDispatchKeyGuard WithoutAutocast() {
  return {c10::autocast_dispatch_keyset};
}

bool Aliases(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() && a.has_storage() && b.has_storage() &&
         a.is_alias_of(b);
}

}  // namespace

StageRunner::StageRunner(const Stage& stage,
                         const StageEnvironment& environment)
    : stage_(stage),
      env_(environment),
      activations_(environment.schedule.num_microbatches) {}

const std::vector<int>* StageRunner::Route(int consumer) const {
  const auto found = stage_.routes.find(consumer);
  return found == stage_.routes.end() ? nullptr : &found->second;
}

StageContext StageRunner::ContextFor(int microbatch, const Call& call) {
  const bool has_loss = is_last() && !call.loss_weights.empty();
  return {.stage = stage_.index,
          .microbatch = microbatch,
          .step = call.step,
          .training = call.training,
          .loss_weight =
              has_loss ? call.loss_weights[microbatch] * call.options.loss_scale
                       : 1.0,
          .batch = &call.microbatch(microbatch),
          .input_labels = activations_[microbatch].input_labels,
          .output_labels = &activations_[microbatch].output_labels};
}

Tensors StageRunner::Gather(const Action& action, const Call& call) {
  if (action.kind == ActionKind::kForward)
    return GatherInputs(action.microbatch, call);
  if (action.kind == ActionKind::kBackwardWeight) return {};
  return GatherGradients(action.microbatch, call);
}

Tensors StageRunner::GatherInputs(int microbatch, const Call& call) {
  if (is_first()) return call.microbatch(microbatch).inputs;
  auto& counts = activations_[microbatch].input_counts;
  counts.clear();
  Labels& labels = activations_[microbatch].input_labels;
  labels.clear();
  Tensors inputs;
  for (int producer : env_.graph.producers(stage_.index)) {
    const Message message = {producer, stage_.index, microbatch};
    Tensors part = env_.mailbox.Take(message);
    if (Labels& theirs = env_.mailbox.labels(message); !theirs.empty()) {
      labels.resize(inputs.size());
      std::ranges::move(std::exchange(theirs, {}), std::back_inserter(labels));
    }
    counts.push_back(static_cast<int>(part.size()));
    if (inputs.empty()) {
      inputs = std::move(part);
    } else {
      std::ranges::move(part, std::back_inserter(inputs));
    }
  }
  if (!labels.empty()) labels.resize(inputs.size());
  return inputs;
}

Tensors StageRunner::GatherGradients(int microbatch, const Call& call) {
  if (is_last()) {
    return {at::full_like(call.result.microbatch_losses[microbatch],
                          ContextFor(microbatch, call).loss_weight)};
  }
  Tensors gradients(activations_[microbatch].num_outputs);
  for (int consumer : env_.graph.consumers(stage_.index)) {
    Tensors part = env_.mailbox.Take({consumer, stage_.index, microbatch});
    const std::vector<int>* route = Route(consumer);
    for (int position = 0; position < part.size(); ++position) {
      if (!part[position].defined()) continue;
      at::Tensor& sum =
          gradients.at(route != nullptr ? route->at(position) : position);
      sum = sum.defined() ? sum + part[position] : std::move(part[position]);
    }
  }
  return gradients;
}

absl::Status StageRunner::Run(const Action& action, Call& call,
                              Tensors& tensors) {
  if (action.kind == ActionKind::kForward)
    return Forward(action.microbatch, call, tensors);
  std::optional<Tape>& tape = activations_[action.microbatch].tape;
  if (action.kind == ActionKind::kBackwardWeight) {
    const auto no_autocast = WithoutAutocast();
    tape.value().BackwardWeight();
  } else {
    tensors = Backward(action, call, std::move(tensors));
  }
  if (action.kind != ActionKind::kBackwardInput) tape.reset();
  return absl::OkStatus();
}

Tensors StageRunner::CallStage(Activation& activation, Tensors inputs,
                               const StageContext& context) {
  if (context.training) {
    activation.tape.emplace();
    // The batch's own gradient, if it wants one, is treated like a weight's.
    if (!is_first()) WatchAll(*activation.tape, inputs, activation.watched);
    // The first run must leave the inputs unedited. The second gets copies too,
    // as CUDA's dropout draws another mask for other strides or alignment.
    for (at::Tensor& input : inputs) {
      if (stage_.recompute && input.defined()) input = input.clone();
    }
  }
  activation.output_labels.clear();
  return stage_.forward(inputs, context);
}

absl::Status StageRunner::Forward(int microbatch, Call& call,
                                  Tensors& tensors) {
  Activation& activation = activations_[microbatch];
  const StageContext context = ContextFor(microbatch, call);
  const bool recompute = call.training && stage_.recompute;
  const std::optional<uint64_t>& seed = env_.options.seed;
  RandomScope random(env_.device,
                     recompute || seed ? RandomScope::Access::kExclusive
                                       : RandomScope::Access::kShared,
                     env_.watchdog);
  if (seed) {
    random.Seed(MixSeed({*seed, static_cast<uint64_t>(env_.replica),
                         static_cast<uint64_t>(call.step),
                         static_cast<uint64_t>(stage_.index),
                         static_cast<uint64_t>(microbatch)}));
  }
  const c10::AutoGradMode grad_mode(call.training);
  if (recompute) {
    activation.random_state = random.Save();
    activation.inputs = tensors;
  }
  // A forward that will be repeated still records its graph, and drops it: only
  // so does it run the same kernels, and show which outputs need a gradient.
  tensors = CallStage(activation, std::move(tensors), context);
  activation.num_outputs = static_cast<int>(tensors.size());
  if (recompute) {
    std::ranges::transform(tensors, tensors.begin(), Cut);
    activation.tape.reset();
  }
  if (!is_last()) {
    if (activation.tape) activation.tape->SetOutputs(tensors);
    return absl::OkStatus();
  }

  if (call.options.return_outputs) {
    for (const at::Tensor& output : tensors) {
      call.result.outputs[microbatch].push_back(
          output.defined() ? output.detach() : output);
    }
  }
  if (call.loss_weights.empty()) return absl::OkStatus();
  if (recompute)
    WatchAll(activation.loss_tape.emplace(), tensors, activation.loss_watched);
  PIPELOOM_ASSIGN_OR_RETURN(at::Tensor loss, CallLoss(tensors, context, call));
  if (call.training)
    (recompute ? activation.loss_tape : activation.tape)->SetOutputs({loss});
  call.result.microbatch_losses[microbatch] = loss.detach();
  tensors.push_back(std::move(loss));
  return absl::OkStatus();
}

absl::StatusOr<at::Tensor> StageRunner::CallLoss(const Tensors& outputs,
                                                 const StageContext& context,
                                                 Call& call) {
  if (call.assumes_equal_rows && !outputs.empty() && outputs[0].defined() &&
      outputs[0].dim() > 0) {
    const int64_t rows = outputs[0].size(0);
    const int64_t earlier = std::exchange(call.output_rows, rows);
    if (earlier != kNone && earlier != rows) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "microbatches have %d and %d rows, and a mean loss cannot weigh them "
          "without targets or inputs on this rank",
          earlier, rows));
    }
  }
  at::Tensor loss = env_.options.loss(outputs, context.batch->targets, context);
  if (!loss.defined() || loss.numel() != 1 || !loss.is_floating_point()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the loss must be one floating-point number, and is %s",
                        ToString(SpecOf(loss))));
  }
  return loss.dim() == 0 ? loss : loss.reshape({});
}

void StageRunner::Recompute(int microbatch, const Call& call) {
  Activation& activation = activations_[microbatch];
  StageContext context = ContextFor(microbatch, call);
  context.recomputing = true;
  RandomScope random(env_.device, RandomScope::Access::kExclusive,
                     env_.watchdog);
  random.Restore(std::exchange(activation.random_state, {}));
  const c10::AutoGradMode grad_mode(true);
  const Tensors outputs =
      CallStage(activation, std::exchange(activation.inputs, {}), context);
  TORCH_CHECK(outputs.size() == activation.num_outputs, "the stage gave ",
              activation.num_outputs, " outputs, and ", outputs.size(),
              " when recomputed");
  activation.tape->SetOutputs(outputs);
}

Tensors StageRunner::Backward(const Action& action, const Call& call,
                              Tensors gradients) {
  Activation& activation = activations_[action.microbatch];
  if (activation.loss_tape) {
    const auto no_autocast = WithoutAutocast();
    gradients = Spread(activation.loss_tape->Backward(std::move(gradients)),
                       activation.loss_watched);
    activation.loss_tape.reset();
  }
  if (stage_.recompute) Recompute(action.microbatch, call);
  const auto no_autocast = WithoutAutocast();
  Tape& tape = activation.tape.value();
  return Spread(action.kind == ActionKind::kBackward
                    ? tape.Backward(std::move(gradients))
                    : tape.BackwardInput(std::move(gradients)),
                activation.watched);
}

absl::Status StageRunner::Scatter(const Action& action, Tensors tensors) {
  if (action.kind == ActionKind::kForward) {
    PIPELOOM_RETURN_IF_ERROR(
        ScatterOutputs(action.microbatch, std::move(tensors)));
    ScatterLabels(action.microbatch);
    return absl::OkStatus();
  }
  if (action.kind == ActionKind::kBackwardWeight) return absl::OkStatus();
  const std::vector<int>& producers = env_.graph.producers(stage_.index);
  auto next = std::make_move_iterator(tensors.begin());
  for (int index = 0; index < producers.size(); ++index) {
    const int count = activations_[action.microbatch].input_counts[index];
    env_.mailbox.Put({stage_.index, producers[index], action.microbatch},
                     Tensors(next, next + count));
    next += count;
  }
  return absl::OkStatus();
}

bool StageRunner::AliasesAWeight(const at::Tensor& tensor) const {
  const auto aliases = [&](const at::Tensor& weight) {
    return Aliases(tensor, weight);
  };
  return std::ranges::any_of(stage_.parameters, aliases) ||
         std::ranges::any_of(stage_.tied, [&](const auto& entry) {
           return aliases(entry.second);
         });
}

absl::Status StageRunner::ScatterOutputs(int microbatch, Tensors outputs) {
  const std::vector<int>& consumers = env_.graph.consumers(stage_.index);
  if (consumers.size() == 1 && outputs.size() == 1 && stage_.routes.empty() &&
      !(IsLocal(consumers[0]) && AliasesAWeight(outputs[0]))) {
    env_.mailbox.Put({stage_.index, consumers[0], microbatch},
                     std::move(outputs));
    return absl::OkStatus();
  }
  std::vector<Tensors> parts;
  Tensors handed_out;
  for (int consumer : consumers) {
    const std::vector<int>* route = Route(consumer);
    Tensors& part = parts.emplace_back(route == nullptr ? outputs : Tensors());
    for (int index = 0; route != nullptr && index < route->size(); ++index) {
      if ((*route)[index] >= outputs.size()) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "its route to stage %d names output %d, and it gave %d", consumer,
            (*route)[index], outputs.size()));
      }
      part.push_back(outputs[(*route)[index]]);
    }
    handed_out.insert(handed_out.end(), part.begin(), part.end());
  }

  for (int index = 0; index < consumers.size(); ++index) {
    for (at::Tensor& tensor : parts[index]) {
      // A stage on this rank may edit its input in place, so it must not share
      // memory with a weight, another input, or a send in flight.
      const auto aliases = [&](const at::Tensor& other) {
        return Aliases(tensor, other);
      };
      if (IsLocal(consumers[index]) &&
          (AliasesAWeight(tensor) ||
           std::ranges::count_if(handed_out, aliases) > 1)) {
        tensor =
            tensor.detach().clone().set_requires_grad(tensor.requires_grad());
      }
    }
    env_.mailbox.Put({stage_.index, consumers[index], microbatch},
                     std::move(parts[index]));
  }
  return absl::OkStatus();
}

void StageRunner::ScatterLabels(int microbatch) {
  Labels& labels = activations_[microbatch].output_labels;
  if (labels.empty()) return;
  labels.resize(activations_[microbatch].num_outputs);
  for (int consumer : env_.graph.consumers(stage_.index)) {
    Labels& part = env_.mailbox.labels({stage_.index, consumer, microbatch});
    if (const std::vector<int>* route = Route(consumer)) {
      for (int output : *route) part.push_back(labels[output]);
    } else {
      part = labels;
    }
  }
}

void StageRunner::Clear() {
  for (Activation& activation : activations_) activation = {};
}

}  // namespace pipeloom::internal
