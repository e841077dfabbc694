#include "executor/src/run/stage_runner.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/autograd/running.h"
#include "executor/src/loss/added_watch.h"
#include "executor/src/loss/empty_mean.h"
#include "executor/src/rows/backward_guard.h"
#include "executor/src/rows/row_marks.h"
#include "executor/src/run/layout.h"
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

// mse_loss and its like leave their result in the memory of all their terms.
at::Tensor Compacted(const at::Tensor& loss) {
  const bool holds_more =
      HasPlainMemory(loss) && loss.storage().nbytes() > loss.nbytes();
  return holds_more ? loss.detach().clone() : loss.detach();
}

// Under the caller's autocast, the backward's own products would be cast too.
c10::impl::ExcludeDispatchKeyGuard WithoutAutocast() {
  return {c10::autocast_dispatch_keyset};
}

// Whether autograd has just computed it. Anything else may be a weight, a table
// or a buffer, which the next stage must not edit, and which this one may write
// to again while it is being sent.
bool IsFresh(const at::Tensor& tensor) {
  return (tensor.is_view() ? tensor._base() : tensor).grad_fn() != nullptr;
}

void AddTo(at::Tensor& sum, at::Tensor more) {
  if (more.defined()) sum = sum.defined() ? sum + more : std::move(more);
}

at::Tensor PopBack(Tensors& tensors) {
  at::Tensor last = std::move(tensors.back());
  tensors.pop_back();
  return last;
}

}  // namespace

StageRunner::StageRunner(const Stage& stage,
                         const StageEnvironment& environment)
    : stage_(stage),
      env_(environment),
      offloads_(HasCopies(environment.schedule)),
      activations_(environment.schedule.num_microbatches),
      seed_guard_(environment.weigher, environment.schedule.num_microbatches),
      row_guards_{RowGuard(stage, environment.options, environment.audit,
                           environment.leftovers),
                  RowGuard(stage, environment.options, environment.audit,
                           environment.leftovers)} {
  for (int later = stage.index; later < env_.schedule.num_stages(); ++later)
    ends_here_ &= IsLocal(later);
}

const std::vector<int>* StageRunner::Route(int consumer) const {
  const auto found = stage_.routes.find(consumer);
  return found == stage_.routes.end() ? nullptr : &found->second;
}

StageContext StageRunner::ContextFor(int microbatch, const Call& call) {
  return {.stage = stage_.index,
          .microbatch = microbatch,
          .step = call.step,
          .training = call.training,
          .loss_weight = call.training || is_last()
                             ? LossWeight(env_.weigher, microbatch)
                             : LossWeight(),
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

void StageRunner::NoteBoundary(Activation& activation,
                               const Tensors& tensors) const {
  if (!offloads_) return;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.has_storage())
      activation.boundary.push_back(tensor.storage().getWeakStorageImpl());
  }
}

std::vector<Stash::Moved> StageRunner::Stow(int microbatch, Stash& stash) {
  Activation& activation = activations_[microbatch];
  for (const std::optional<Tape>* tape :
       {&activation.tape, &activation.loss_tape}) {
    if (*tape) stash.AddSavedBy(**tape);
  }
  for (at::Tensor& input : activation.inputs) {
    if (!is_first()) stash.Add(input);
  }
  return stash.Take(activation.boundary);
}

Tensors StageRunner::GatherInputs(int microbatch, const Call& call) {
  Activation& activation = activations_[microbatch];
  activation.extras = {};
  activation.extras.device = env_.device;
  if (is_first()) return call.microbatch(microbatch).inputs;
  auto& counts = activation.input_counts;
  counts.clear();
  Labels& labels = activation.input_labels;
  labels.clear();
  RowMarks& marks = activation.input_marks;
  marks.clear();
  Tensors inputs;
  for (int producer : env_.graph.producers(stage_.index)) {
    const Message message = {producer, stage_.index, microbatch};
    Tensors part = env_.mailbox.Take(message);
    Labels theirs = std::exchange(env_.mailbox.labels(message), {});
    if (producer + 1 == stage_.index) activation.extras.Unpack(part, theirs);
    if (!theirs.empty()) {
      labels.resize(inputs.size());
      std::ranges::move(theirs, std::back_inserter(labels));
    }
    marks.append(env_.mailbox.row_marks(message));
    marks.resize(inputs.size() + part.size());
    counts.push_back(static_cast<int>(part.size()));
    if (inputs.empty()) {
      inputs = std::move(part);
    } else {
      std::ranges::move(part, std::back_inserter(inputs));
    }
  }
  if (!labels.empty()) labels.resize(inputs.size());
  activation.num_extras_in = activation.extras.size();
  activation.has_loss_in = activation.extras.loss.defined();
  return inputs;
}

Tensors StageRunner::GatherGradients(int microbatch, const Call& call) {
  Activation& activation = activations_[microbatch];
  if (is_last()) {
    const Weigher& weigher = env_.weigher;
    const at::Tensor& loss = call.weighed_losses[microbatch];
    Tensors seeds = {weigher.Seed(microbatch, loss)};
    if (activation.has_terms_apart) {
      const at::Tensor plain =
          at::empty({}, at::dtype(at::kDouble).device(env_.device));
      seeds.push_back(weigher.Seed(microbatch, plain, Basis::kElements));
      seeds.push_back(weigher.Seed(microbatch, plain, Basis::kSum));
    }
    if (!activation.parts.empty())
      seeds.push_back(env_.study.terms().Seed(activation.parts, microbatch));
    return seeds;
  }
  Tensors gradients(activation.num_outputs);
  for (int consumer : env_.graph.consumers(stage_.index)) {
    Tensors part = env_.mailbox.Take({consumer, stage_.index, microbatch});
    const std::vector<int>* route = Route(consumer);
    const size_t count = route != nullptr ? route->size() : gradients.size();
    for (int position = 0; position < count; ++position) {
      AddTo(gradients.at(route != nullptr ? route->at(position) : position),
            std::move(part.at(position)));
    }
    if (consumer == stage_.index + 1 && activation.has_loss_out)
      activation.loss_gradient = std::move(part.at(count));
  }
  return gradients;
}

absl::Status StageRunner::Run(const Action& action, Call& call,
                              Tensors& tensors) {
  const bool adds_to_weights = action.kind == ActionKind::kBackward ||
                               action.kind == ActionKind::kBackwardWeight;
  if (adds_to_weights)
    weight_passes_ = (weight_passes_ + 1) % env_.schedule.num_microbatches;
  env_.account.BeginAction(stage_.index,
                           adds_to_weights && weight_passes_ == 0);
  seed_guard_.BeginAction();
  if (action.kind == ActionKind::kForward) {
    PIPELOOM_RETURN_IF_ERROR(Forward(action.microbatch, call, tensors));
    PIPELOOM_RETURN_IF_ERROR(Try(action.microbatch, call, tensors));
    // Not inside the forward, where ranks that are threads may take turns.
    if (is_last()) PIPELOOM_RETURN_IF_ERROR(env_.replicas.Reweigh(call));
    return env_.account.EndAction();
  }
  StageContext context = ContextFor(action.microbatch, call);
  context.recomputing = true;
  const ContextScope scope(context);
  std::optional<BackwardTap> tap;
  if (activations_[action.microbatch].guards_backward) tap.emplace();
  std::optional<Tape>& tape = activations_[action.microbatch].tape;
  if (action.kind == ActionKind::kBackwardWeight) {
    const auto no_autocast = WithoutAutocast();
    tape.value().BackwardWeight();
  } else {
    PIPELOOM_RETURN_IF_ERROR(Backward(action, call, tensors));
  }
  if (adds_to_weights) tape.reset();
  PIPELOOM_RETURN_IF_ERROR(
      seed_guard_.EndBackward(action.microbatch, adds_to_weights));
  return env_.account.EndAction();
}

Tensors StageRunner::CallWatchingAdded(Tensors& inputs,
                                       const StageContext& context) {
  Extras& extras = *context.extras;
  const int mode = context.training ? 1 : 0;
  std::optional<AddedWatch> watch;
  if (watches_added_[mode] && !extras.has_reduction && !context.recomputing)
    extras.watch = &watch.emplace(inputs, *context.batch);
  const absl::Cleanup forget = [&] { extras.watch = nullptr; };
  Tensors outputs = stage_.forward(inputs, context);
  has_judged_added_[mode] |= watch && watch->has_judged();
  watches_added_[mode] =
      std::exchange(extras.has_assumed_mean, false) && !has_judged_added_[mode];
  return outputs;
}

Tensors StageRunner::CallStage(Activation& activation, Tensors inputs,
                               const StageContext& context) {
  if (context.training) {
    activation.tape.emplace();
    if (!is_first()) WatchAll(*activation.tape, inputs, activation.watched);
    // The first run must leave the inputs unedited. The second gets copies too,
    // as CUDA's dropout draws another mask for other strides or alignment.
    for (at::Tensor& input : inputs) {
      if (stage_.recompute && input.defined()) input = input.clone();
    }
  }
  Extras& extras = *context.extras;
  if (activation.has_loss_in) extras.loss = PopBack(inputs);
  activation.output_labels.clear();
  extras.first_node = at::sequence_number::peek();
  extras.has_reduction = env_.options.reduction != Reduction::kAuto;
  Tensors outputs = CallWatchingAdded(inputs, context);
  for (at::Tensor& output : outputs) {
    const auto is_output = [&](const at::Tensor& input) {
      return Aliases(input, output);
    };
    // An input that is passed on is ours, unless it is the trainer's batch.
    if (!is_last() && output.defined() && !IsFresh(output) &&
        (is_first() || std::ranges::none_of(inputs, is_output))) {
      output = output.clone();
    }
  }
  if (!context.recomputing) activation.has_loss_out = extras.loss.defined();
  if (extras.loss.defined()) outputs.push_back(std::exchange(extras.loss, {}));
  return outputs;
}

absl::StatusOr<bool> StageRunner::CallGuarded(Activation& activation,
                                              Tensors& tensors,
                                              const StageContext& context,
                                              const Call& call,
                                              RowGuard::Taps& taps) {
  const SideWatch side(call, context.microbatch);
  const int64_t versions = VersionsOf(stage_.buffers);
  RowGuard& rows = row_guards_[call.training ? 1 : 0];
  if (env_.checks_rows)
    rows.Begin(call, context, tensors, activation.input_marks, taps);
  env_.account.TakeReaches();
  tensors = CallStage(activation, std::move(tensors), context);
  taps.EndStage();
  const Footprint footprint = {
      at::sequence_number::peek() - context.extras->first_node,
      VersionsOf(stage_.buffers) - versions};
  bool is_novel = false;
  if (call.training) {
    is_novel = seed_guard_.EndForward(context.microbatch, footprint, tensors);
    if (env_.account.TakeReaches().of_weights > 0 ||
        activation.tape.value().HasInputGradients()) {
      PIPELOOM_RETURN_IF_ERROR(
          seed_guard_.CheckOwnBackward(context.microbatch, stage_.recompute));
    }
  }
  PIPELOOM_RETURN_IF_ERROR(
      side.Check(ends_here_ && !(call.training && stage_.recompute)));
  PIPELOOM_RETURN_IF_ERROR(rows.End(
      {tensors.data(), tensors.size() - (activation.has_loss_out ? 1 : 0)},
      footprint, is_novel));
  activation.guards_backward =
      rows.watch() != nullptr &&
      GuardBackward(*rows.watch(), tensors, env_.has_replicas, env_.leftovers,
                    context.microbatch);
  return is_novel;
}

absl::Status StageRunner::Try(int microbatch, const Call& call,
                              const Tensors& results) {
  RowGuard& rows = row_guards_[call.training ? 1 : 0];
  PIPELOOM_RETURN_IF_ERROR(rows.CheckResults(results));
  if (rows.wants_trial()) {
    const RandomNumbers::ForwardScope random(env_.random, stage_.index,
                                             microbatch, /*is_repeated=*/false);
    PIPELOOM_RETURN_IF_ERROR(rows.Try(ContextFor(microbatch, call)));
  }
  if (is_last() && rows.watch() != nullptr) {
    PIPELOOM_RETURN_IF_ERROR(
        CheckTargetOrder(call, microbatch, results, rows.marks()));
  }
  activations_[microbatch].output_marks = rows.marks();
  forwards_ = (forwards_ + 1) % env_.schedule.num_microbatches;
  if (forwards_ == 0) rows.EndCall();
  return absl::OkStatus();
}

absl::Status StageRunner::Forward(int microbatch, Call& call,
                                  Tensors& tensors) {
  Activation& activation = activations_[microbatch];
  Extras& extras = activation.extras;
  StageContext context = ContextFor(microbatch, call);
  context.extras = &extras;
  const ContextScope scope(context);
  const bool recompute = call.training && stage_.recompute;
  const RandomNumbers::ForwardScope random(env_.random, stage_.index,
                                           microbatch, recompute);
  context.on_layer = &random.on_layer();
  std::optional<LeafWatch> watch;
  if (call.training) watch.emplace();
  const c10::AutoGradMode grad_mode(call.training);
  if (activation.has_loss_in) tensors.push_back(std::exchange(extras.loss, {}));
  std::optional<OpWatch> operators;
  if (is_last() &&
      (env_.study.WatchesStage(call) || env_.metric_study.WatchesStage(call)))
    env_.study.Watch(operators, microbatch, call);
  activation.boundary.clear();
  if (!is_first()) NoteBoundary(activation, tensors);
  if (recompute) {
    activation.inputs = tensors;
    activation.replay.Before(stage_.buffers);
  }
  RowGuard::Taps taps;
  // A forward that will be repeated still records its graph, and drops it: only
  // so does it run the same kernels, and show which outputs need a gradient.
  PIPELOOM_ASSIGN_OR_RETURN(
      const bool is_novel,
      CallGuarded(activation, tensors, context, call, taps));
  if (call.training && !std::exchange(has_counted_uses_, true))
    env_.account.CountUses(tensors);
  if (is_novel) PIPELOOM_RETURN_IF_ERROR(CheckEmbeddings(tensors));
  Tensors uncut;
  if (recompute) {
    uncut = tensors;
    activation.replay.After(stage_.buffers, tensors, replay_memory_);
    std::ranges::transform(tensors, tensors.begin(), Cut);
    activation.first_tape = std::exchange(activation.tape, std::nullopt);
    if (is_last()) {
      WatchAll(activation.loss_tape.emplace(), tensors,
               activation.loss_watched);
    }
  } else if (activation.tape && !is_last()) {
    activation.tape->SetOutputs(tensors);
  }
  if (activation.has_loss_out) extras.loss = PopBack(tensors);
  activation.num_outputs = static_cast<int>(tensors.size());
  if (!is_last()) {
    NoteBoundary(activation, tensors);
    return absl::OkStatus();
  }

  const int count = env_.schedule.num_microbatches;
  if (call.options.return_outputs) {
    call.result.outputs.resize(count);
    for (const at::Tensor& output : tensors) {
      call.result.outputs[microbatch].push_back(
          output.defined() ? output.detach() : output);
    }
  }
  if (HasLoss(tensors, call))
    PIPELOOM_RETURN_IF_ERROR(
        RunLoss(activation, context, uncut, operators, call, tensors));
  if (is_novel) PIPELOOM_RETURN_IF_ERROR(CheckEmbeddings(tensors));
  if (call.training) seed_guard_.EndLoss(microbatch, tensors);
  if (microbatch < call.active) env_.metrics.Add(extras, microbatch, count);
  extras = {};
  return absl::OkStatus();
}

// An evaluation without targets has a loss if it has all that training had.
// Before any training, that is a model that itself gives a number.
bool StageRunner::HasLoss(const Tensors& outputs, const Call& call) {
  const bool has_targets = !call.microbatch(0).targets.empty();
  const bool gives_a_number = !outputs.empty() && outputs[0].defined() &&
                              outputs[0].dim() == 0 &&
                              outputs[0].is_floating_point();
  if (call.training) {
    needs_targets_ = has_targets;
    needs_a_number_ = gives_a_number;
  }
  return env_.options.loss &&
         (has_targets ||
          (!needs_targets_ && (gives_a_number || !needs_a_number_)));
}

absl::Status StageRunner::RunLoss(Activation& activation,
                                  const StageContext& context,
                                  const Tensors& uncut,
                                  std::optional<OpWatch>& operators, Call& call,
                                  Tensors& tensors) {
  const uint64_t first_node = at::sequence_number::peek();
  const int64_t reads = env_.weigher.reads();
  if (env_.study.Watches() || env_.metric_study.Watches(call))
    env_.study.Watch(operators, context.microbatch, call);
  for (auto& [name, metric] : activation.extras.returned)
    metric.is_of_stage = true;
  if (operators) operators->BeginLoss();
  at::Tensor loss = env_.options.loss(tensors, context.batch->targets, context);
  if (operators) operators->Stop();
  if (!loss.defined() || loss.numel() != 1 || !loss.is_floating_point()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the loss must be one floating-point number, and is %s",
                        ToString(SpecOf(loss))));
  }
  // If the model has computed the loss, the graph to read is the stage's.
  std::optional<size_t> output;
  for (size_t index = 0; index < std::min(uncut.size(), tensors.size());
       ++index) {
    if (loss.is_same(tensors[index])) output = index;
  }
  const at::Tensor to_read = output ? uncut[*output] : loss;
  const int microbatch = context.microbatch;
  PIPELOOM_RETURN_IF_ERROR(env_.weigher.Admit(tensors, call));
  const LossCall seen = {microbatch,
                         to_read,
                         tensors,
                         {activation.extras.first_node, first_node},
                         env_.account.TakeReaches(),
                         env_.weigher.reads() > reads,
                         operators,
                         row_guards_[call.training ? 1 : 0].has_sight()};
  PIPELOOM_RETURN_IF_ERROR(env_.study.Observe(seen, call));
  PIPELOOM_RETURN_IF_ERROR(env_.metric_study.Observe(
      std::move(activation.extras.returned), seen, call));
  if (loss.dim() != 0) loss = loss.reshape({});
  PIPELOOM_ASSIGN_OR_RETURN(
      const std::optional<Parts> parts,
      env_.study.terms().Take(seen, activation.extras, call));
  Tensors terms = activation.extras.Join(parts ? at::zeros_like(loss) : loss,
                                         microbatch, env_.weigher);
  activation.has_terms_apart = terms.size() > 1;
  if (env_.weigher.MayBeEmpty(microbatch))
    KeepZeroGradients(terms[0], activation.extras.first_node);
  loss = parts ? loss + terms[0] : terms[0];
  if (activation.has_terms_apart) loss = loss + terms[1] + terms[2];
  activation.parts.clear();
  activation.recomputed_loss = parts ? output : std::nullopt;
  if (parts && !output) {
    activation.parts = parts->names;
    terms.push_back(parts->values);
  }
  if (call.training)
    (activation.loss_tape ? activation.loss_tape : activation.tape)
        ->SetOutputs(terms);
  call.weighed_losses.resize(env_.schedule.num_microbatches);
  call.weighed_losses[microbatch] = Compacted(terms[0]);
  call.result.microbatch_losses.resize(env_.schedule.num_microbatches);
  call.result.microbatch_losses[microbatch] =
      activation.has_terms_apart || parts ? loss.detach()
                                          : call.weighed_losses[microbatch];
  tensors.push_back(std::move(loss));
  return absl::OkStatus();
}

absl::Status StageRunner::Recompute(int microbatch, const Call& call) {
  Activation& activation = activations_[microbatch];
  Extras extras;
  extras.device = env_.device;
  StageContext context = ContextFor(microbatch, call);
  context.recomputing = true;
  context.extras = &extras;
  const ContextScope scope(context);
  const RandomNumbers::ForwardScope random(env_.random, stage_.index,
                                           microbatch, /*is_repeated=*/true);
  context.on_layer = &random.on_layer();
  const c10::AutoGradMode grad_mode(true);
  std::optional<RowWatch> rows;
  std::optional<OperatorTap<RowWatch>> tap;
  if (activation.guards_backward) {
    ShowRows(rows.emplace(env_.options.locate), call, microbatch,
             activation.inputs, activation.input_marks);
    tap.emplace(*rows);
  }
  std::optional<OpWatch> operators;
  if (activation.recomputed_loss) env_.study.Watch(operators, microbatch, call);
  const Tensors outputs =
      CallStage(activation, std::exchange(activation.inputs, {}), context);
  if (operators) operators->Stop();
  tap.reset();
  if (rows)
    GuardBackward(*rows, outputs, env_.has_replicas, env_.leftovers,
                  microbatch);
  if (is_last() && env_.weigher.MayBeEmpty(microbatch)) {
    for (const at::Tensor& output : outputs)
      KeepZeroGradients(output, extras.first_node);
  }
  Tensors starts = outputs;
  if (operators && activation.recomputed_loss) {
    Parts parts = env_.study.terms().PartsOf(
        operators->TermsOf(outputs.at(*activation.recomputed_loss)),
        extras.first_node);
    activation.parts = std::move(parts.names);
    starts.push_back(std::move(parts.values));
  }
  activation.tape.value().SetOutputs(starts);
  return activation.replay.Compare(
      outputs,
      absl::StrFormat("stage %d, microbatch %d,", stage_.index, microbatch),
      env_.audit);
}

absl::Status StageRunner::Backward(const Action& action, const Call& call,
                                   Tensors& gradients) {
  Activation& activation = activations_[action.microbatch];
  if (!is_last() && activation.has_loss_out)
    gradients.push_back(std::exchange(activation.loss_gradient, {}));
  if (activation.loss_tape) {
    const auto no_autocast = WithoutAutocast();
    gradients = Spread(activation.loss_tape->Backward(std::move(gradients)),
                       activation.loss_watched);
    activation.loss_tape.reset();
  }
  std::optional<Replay::Scope> replay;
  if (stage_.recompute) {
    replay.emplace(activation.replay, stage_.buffers, replay_memory_);
    PIPELOOM_RETURN_IF_ERROR(Recompute(action.microbatch, call));
    PIPELOOM_RETURN_IF_ERROR(replay->EndForward());
    if (activation.recomputed_loss) {
      gradients.push_back(
          env_.study.terms().Seed(activation.parts, action.microbatch));
    }
  }
  const auto no_autocast = WithoutAutocast();
  Tape& tape = activation.tape.value();
  gradients = action.kind == ActionKind::kBackward
                  ? tape.Backward(std::move(gradients))
                  : tape.BackwardInput(std::move(gradients));
  if (activation.first_tape) {
    Tensors more = activation.first_tape->Backward({});
    for (size_t index = 0; index < more.size(); ++index)
      AddTo(gradients.at(index), std::move(more[index]));
    activation.first_tape.reset();
  }
  gradients = Spread(std::move(gradients), activation.watched);
  if (activation.has_loss_in) activation.loss_gradient = PopBack(gradients);
  if (replay) PIPELOOM_RETURN_IF_ERROR(replay->EndBackward());
  return absl::OkStatus();
}

absl::Status StageRunner::CheckEmbeddings(const Tensors& outputs) const {
  if (activations_.size() == 1 || !env_.checks_rows ||
      !ScalesByFrequency(outputs))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "an embedding has scale_grad_by_freq, and would count only one "
      "microbatch's words; turn that off, or `check_rows` to allow it");
}

absl::Status StageRunner::Scatter(const Action& action, Tensors tensors) {
  if (action.kind == ActionKind::kForward)
    return ScatterOutputs(action.microbatch, tensors);
  if (action.kind == ActionKind::kBackwardWeight) return absl::OkStatus();
  Activation& activation = activations_[action.microbatch];
  const std::vector<int>& producers = env_.graph.producers(stage_.index);
  auto next = std::make_move_iterator(tensors.begin());
  for (int index = 0; index < producers.size(); ++index) {
    const int count = activation.input_counts[index];
    Tensors part(next, next + count);
    next += count;
    for (at::Tensor& gradient : part) {
      // W may still need it, and the producer's backward may edit it.
      if (action.kind == ActionKind::kBackwardInput &&
          IsLocal(producers[index]) && gradient.defined() &&
          SharesMemory(gradient)) {
        gradient = gradient.clone();
      }
    }
    if (producers[index] + 1 == stage_.index) {
      part.resize(count + activation.num_extras_in);
      if (activation.has_loss_in)
        part[count] = std::exchange(activation.loss_gradient, {});
    }
    env_.mailbox.Put({stage_.index, producers[index], action.microbatch},
                     std::move(part));
  }
  return absl::OkStatus();
}

absl::Status StageRunner::ScatterOutputs(int microbatch,
                                         const Tensors& outputs) {
  Activation& activation = activations_[microbatch];
  const std::vector<int>& consumers = env_.graph.consumers(stage_.index);
  Labels& all_labels = activation.output_labels;
  if (!all_labels.empty()) all_labels.resize(activation.num_outputs);
  RowMarks& all_marks = activation.output_marks;
  all_marks.resize(activation.num_outputs);
  c10::SmallVector<Tensors, 2> parts;
  Tensors handed_out;
  for (int consumer : consumers) {
    const std::vector<int>* route = Route(consumer);
    Tensors& part = parts.emplace_back(route == nullptr ? outputs : Tensors());
    Labels& labels = env_.mailbox.labels({stage_.index, consumer, microbatch});
    if (route == nullptr) labels = all_labels;
    RowMarks& marks =
        env_.mailbox.row_marks({stage_.index, consumer, microbatch});
    marks = route == nullptr ? all_marks : RowMarks();
    for (int index = 0; route != nullptr && index < route->size(); ++index) {
      if ((*route)[index] >= outputs.size()) {
        return absl::InvalidArgumentError(absl::StrFormat(
            "its route to stage %d names output %d, and it gave %d", consumer,
            (*route)[index], outputs.size()));
      }
      part.push_back(outputs[(*route)[index]]);
      marks.push_back(all_marks[(*route)[index]]);
      if (!all_labels.empty()) labels.push_back(all_labels[(*route)[index]]);
    }
    handed_out.insert(handed_out.end(), part.begin(), part.end());
  }

  for (int index = 0; index < consumers.size(); ++index) {
    for (at::Tensor& tensor : parts[index]) {
      // A stage on this rank may edit its input in place, so it must not share
      // memory with another input, or a send in flight.
      const auto aliases = [&](const at::Tensor& other) {
        return Aliases(tensor, other);
      };
      if (IsLocal(consumers[index]) &&
          std::ranges::count_if(handed_out, aliases) > 1) {
        tensor =
            tensor.detach().clone().set_requires_grad(tensor.requires_grad());
      }
    }
    const Message message = {stage_.index, consumers[index], microbatch};
    if (consumers[index] == stage_.index + 1)
      activation.extras.Pack(parts[index], env_.mailbox.labels(message));
    env_.mailbox.Put(message, std::move(parts[index]));
  }
  activation.extras = {};
  return absl::OkStatus();
}

void StageRunner::Clear() {
  for (Activation& activation : activations_) activation = {};
}

}  // namespace pipeloom::internal
