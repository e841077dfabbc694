#include "executor/src/loss/loss_trial.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <iterator>
#include <numbers>
#include <utility>

#include "absl/strings/str_format.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/autograd/running.h"
#include "executor/src/loss/extras.h"
#include "executor/src/loss/undone_writes.h"
#include "executor/src/loss/widening.h"
#include "executor/src/operators/assertion_guard.h"
#include "executor/src/run/layout.h"
#include "pipeloom/executor/catch.h"

namespace pipeloom::internal {
namespace {

// A tensor with other rows, such as a table or a weight, is no part of the
// batch. The others are copied even if they stay alone, since the function may
// write to them.
void Prepend(const at::Tensor* first, std::optional<int64_t> rows,
             at::Tensor& second) {
  if (!second.defined() || second.dim() == 0 || second.size(0) != rows) return;
  second = first != nullptr ? at::cat({*first, second}) : second.clone();
}

// A leaf whose elements have gone up to a quarter of the way to 0.75, each its
// own. That keeps them fit for a probability. Unless it `must`, this moves them
// only if they are much the same in every row, as behind a last layer of zeros,
// where no value shows what passes between the rows.
at::Tensor Moved(const at::Tensor& output, int microbatch, bool must) {
  const at::Tensor values = output.detach();
  if (values.dim() == 0 || values.numel() == 0 || !values.is_floating_point())
    return at::Tensor(values).set_requires_grad(true);
  std::vector<int64_t> sizes(values.dim(), 1);
  sizes.front() = values.size(0);
  sizes.back() = values.size(-1);
  at::Tensor way = at::arange(c10::multiply_integers(sizes),
                              values.options().dtype(at::kDouble))
                       .add_(microbatch / std::numbers::pi)
                       .mul_(std::numbers::phi)
                       .frac_()
                       .div_(4);
  if (!must) {
    const auto [low, high] =
        values.reshape({-1, values.dim() > 1 ? sizes.back() : 1}).aminmax(0);
    way.mul_((high - low).amax() < 1e-2);
  }
  way = way.view(sizes).to(values.scalar_type());
  return values.mul(1 - way).add_(way, 0.75).set_requires_grad(true);
}

bool HaveSameSizes(const Tensors& some, const Tensors& others) {
  return std::ranges::equal(some, others,
                            [](const at::Tensor& a, const at::Tensor& b) {
                              return a.sizes() == b.sizes();
                            });
}

Tensors TensorsOf(const Batch& batch) {
  Tensors all;
  ForEachTensor(batch, [&](const at::Tensor& each) { all.push_back(each); });
  return all;
}

}  // namespace

bool LossTrial::IsPossible(const at::Tensor& loss, const Tensors& outputs,
                           const OpWatch& watch) {
  Tensors with_graph;
  std::ranges::copy_if(outputs, std::back_inserter(with_graph),
                       &at::Tensor::requires_grad);
  return !IsSubclass(loss) && std::ranges::none_of(outputs, IsSubclass) &&
         !watch.RecipeOf(loss).is_random &&
         !watch.TakesNumber(loss, with_graph);
}

double LossTrial::ValueOf(const LossCall& seen) const {
  return (has_terms()
              ? terms_->AsMeanOverRows(terms_->terms(), {seen.microbatch})
              : seen.loss)
      .item<double>();
}

TrialLoss LossTrial::LossOf(const Piece* first, Piece second) const {
  StageContext context = *CurrentStageContext();
  // It may take gradients of its own.
  const c10::AutoGradMode grad_mode(context.training);
  const uint64_t first_node = at::sequence_number::peek();
  const Tensors leaves = second.outputs;
  Batch& batch = second.batch;
  const std::optional<int64_t> output_rows = RowsOf(second.outputs);
  const std::optional<int64_t> rows = RowsOf(batch.targets);
  for (size_t index = 0; index < second.outputs.size(); ++index) {
    Prepend(first != nullptr ? &first->outputs.at(index) : nullptr, output_rows,
            second.outputs[index]);
  }
  for (size_t index = 0; index < batch.targets.size(); ++index) {
    Prepend(first != nullptr ? &first->batch.targets.at(index) : nullptr, rows,
            batch.targets[index]);
  }
  for (auto& [name, side] : batch.side) {
    const at::Tensor* earlier =
        first != nullptr ? &first->batch.side.at(name) : nullptr;
    // One that goes whole to each microbatch is the same tensor.
    if (first == nullptr || first->microbatch == second.microbatch ||
        !earlier->is_same(side))
      Prepend(earlier, rows ? rows : output_rows, side);
  }
  std::optional<Widening> widening;
  if (second.is_wide) {
    widening.emplace(leaves, is_heavy_);
    for (at::Tensor& target : batch.targets) target = Widening::Of(target);
    for (auto& [name, side] : batch.side) side = Widening::Of(side);
  }
  context.batch = &batch;
  context.recomputing = true;
  Extras extras;
  extras.is_of_trial = true;
  context.extras = &extras;
  const ContextScope scope(context);
  UndoneWrites writes(second.outputs);
  OpWatch watch(/*constant_factors=*/false, /*rows=*/0);
  if (has_terms()) {
    const auto all_rows = RowsOf(TargetsOf(batch)).value_or(0);
    watch.WatchMasks(batch, batch, static_cast<double>(all_rows),
                     context.training);
    watch.WatchTerms(context.training);
  }
  watch.BeginLoss();
  const at::Tensor loss = function_(second.outputs, batch.targets, context);
  watch.Stop();
  writes.Stop();
  second.outputs.clear();
  at::Tensor weighed = loss;
  if (has_terms()) {
    std::vector<int> microbatches = {second.microbatch};
    if (first != nullptr) microbatches.push_back(first->microbatch);
    weighed = terms_->AsMeanOverRows(watch.TermsOf(loss), microbatches)
                  .to(loss.scalar_type());
  }
  TrialLoss result =
      TrialLoss::Of(weighed, leaves, first_node, watch.has_rounded());
  result.recipe = watch.RecipeOf(loss);
  result.num_divisions = watch.num_divisions();
  result.metrics = std::move(extras.returned);
  for (auto& [name, metric] : result.metrics) metric.Read(watch, batch);
  return result;
}

absl::Status LossTrial::CheckIsFaithful(const TrialResult& result,
                                        const LossCall& seen) const {
  const at::Tensor& loss = seen.loss;
  if (result.parts[1].recipe.outline ==
      seen.watch.value().RecipeOf(loss).outline)
    return absl::OkStatus();
  return Catching([&] {
    const StageContext& context = *CurrentStageContext();
    Piece unmoved = {context.microbatch, seen.outputs, *context.batch};
    for (at::Tensor& output : unmoved.outputs) {
      if (output.defined() && output.requires_grad())
        output = output.detach().set_requires_grad(true);
    }
    const TrialLoss again = LossOf(nullptr, std::move(unmoved));
    const std::array values = {ValueOf(seen), again.value.item<double>()};
    if (!HalvesDiffer(values, again.precision)) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrFormat(
        "for rows that have just given %g it takes another path and gives %g, "
        "as if it kept state or needed the gradient of a stage's weight",
        values[0], values[1]));
  });
}

absl::StatusOr<LossTrial::Repeat> LossTrial::RepeatPrevious() const {
  if (!previous_) return absl::NotFoundError("nothing has been tried");
  return Catching([&]() -> absl::StatusOr<Repeat> {
    const TrialLoss& earlier = previous_.value().alone;
    const TrialLoss again = LossOf(nullptr, previous_.value());
    return Repeat{at::stack({earlier.value, again.value}),
                  again.recipe.digest != earlier.recipe.digest};
  });
}

absl::StatusOr<TrialLoss> LossTrial::Alone(const LossCall& seen) const {
  return Catching([&]() -> absl::StatusOr<TrialLoss> {
    return Own(seen.outputs, /*is_wide=*/false).alone;
  });
}

LossTrial::Piece LossTrial::Own(const Tensors& outputs, bool is_wide) const {
  const StageContext& context = *CurrentStageContext();
  Piece piece = {context.microbatch, outputs, *context.batch, is_wide};
  for (at::Tensor& output : piece.outputs) {
    if (!output.defined()) continue;
    const bool has_graph = output.requires_grad();
    if (is_wide) output = Widening::Of(output.detach());
    // Without a graph it may be a buffer that the next forward fills again.
    output = has_graph ? Moved(output, context.microbatch, /*must=*/false)
                       : output.clone();
  }
  piece.alone = LossOf(nullptr, piece);
  return piece;
}

LossTrial::Piece LossTrial::MakeUp(Piece own, const Call& call,
                                   int other) const {
  for (at::Tensor& output : own.outputs) {
    // An evaluation's stay as they are beside other targets.
    if (output.defined() &&
        (output.requires_grad() ||
         (!call.training && call.active == 1 && output.is_floating_point()))) {
      output = Moved(output, own.microbatch + 1, /*must=*/true)
                   .set_requires_grad(call.training);
    }
  }
  if (other < call.active &&
      HaveSameSizes(TensorsOf(call.microbatch(other)), TensorsOf(own.batch))) {
    own.microbatch = other;
    own.batch = call.microbatch(other);
  }
  own.alone = LossOf(nullptr, own);
  return own;
}

bool LossTrial::Widens(const LossCall& seen, bool training) {
  if (previous_) return previous_->is_wide;
  if (fails_widened_[training ? 1 : 0] || !Widening::IsOfUse(seen.outputs))
    return false;
  if (training) is_heavy_ = IsHeavy(seen.loss, seen.first_nodes.of_loss);
  return !is_heavy_ || std::has_single_bit(call_);
}

absl::StatusOr<TrialResult> LossTrial::Run(const LossCall& seen,
                                           Partner partner, const Call& call,
                                           std::optional<int> other) {
  has_run_ = true;
  const auto run = [&](bool is_wide) {
    return Run(seen.outputs, partner, is_wide, call,
               other.value_or(seen.microbatch > 0 ? seen.microbatch - 1 : 1));
  };
  if (!Widens(seen, call.training)) return run(/*is_wide=*/false);
  // It has worked in float32 then, so another type would mend nothing.
  const bool has_worked = previous_.has_value();
  absl::StatusOr<TrialResult> result = run(/*is_wide=*/true);
  if (result.ok() || has_worked) return result;
  previous_.reset();
  result = run(/*is_wide=*/false);
  fails_widened_[call.training ? 1 : 0] = result.ok();
  return result;
}

void LossTrial::EndCall() {
  previous_.reset();
  if (std::exchange(has_run_, false)) ++call_;
}

absl::StatusOr<TrialResult> LossTrial::Run(const Tensors& outputs,
                                           Partner partner, bool is_wide,
                                           const Call& call, int other) {
  return Catching([&]() -> absl::StatusOr<TrialResult> {
    const Piece own = Own(outputs, is_wide);
    std::optional<Piece> first = partner == Partner::kMadeUp
                                     ? std::nullopt
                                     : std::exchange(previous_, own);
    if (partner == Partner::kPrevious && !first)
      partner = own.microbatch > 0 ? Partner::kMadeUp : Partner::kItself;
    const std::pair form(own.alone.recipe.outline, partner);
    std::optional<AssertionGuard> guard;
    if (!harmless_.contains(form)) guard.emplace();
    if (partner == Partner::kItself) first = own;
    if (partner == Partner::kMadeUp) first = MakeUp(own, call, other);
    TrialResult result = {
        .microbatches = {first.value().microbatch, own.microbatch},
        .is_made_up = partner == Partner::kMadeUp,
        .parts = {first.value().alone, own.alone},
        .both = LossOf(&first.value(), own)};
    if (guard && !guard->fault().empty())
      return absl::OutOfRangeError(guard->fault());
    harmless_.insert(form);
    return result;
  });
}

}  // namespace pipeloom::internal
