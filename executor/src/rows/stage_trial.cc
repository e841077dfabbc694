#include "executor/src/rows/stage_trial.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/autograd/running.h"
#include "executor/src/operators/assertion_guard.h"
#include "executor/src/operators/operator_tap.h"
#include "executor/src/rows/row_marks.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

constexpr int64_t kTrialSample = 1 << 14;

at::Tensor CopyAsLeaf(const at::Tensor& tensor) {
  return tensor.detach().clone().set_requires_grad(tensor.requires_grad());
}

// Other values of the same range.
at::Tensor MadeUpLike(const at::Tensor& own) {
  return own.requires_grad() ? own.detach().roll(1, -1).mul_(0.75) : own;
}

}  // namespace

StageTrial::Operand StageTrial::OfBatch(const at::Tensor& own,
                                        const at::Tensor& other) {
  if (!AreParts(own, other)) return {own};
  return {CopyAsLeaf(own), other.detach(), {RowReach::kOwnRow, RowAxis()}};
}

std::optional<StageTrial> StageTrial::Of(const Call& call, int microbatch,
                                         const Tensors& inputs,
                                         const RowMarks& marks, bool is_first) {
  StageTrial trial;
  trial.rows_ = RowsIn(call, microbatch);
  const int partner = microbatch == 0 ? 1 : microbatch - 1;
  // Rows that are made up are as many as its own.
  const bool is_even = is_first || RowsIn(call, partner) == trial.rows_;
  trial.joined_rows_ =
      trial.rows_ + RowsIn(call, is_even ? partner : microbatch);
  const Batch& own = call.microbatch(microbatch);
  const Batch& other = call.microbatch(partner);
  bool is_plain =
      trial.rows_ > 0 && std::ranges::all_of(inputs, [](auto& t) {
        return !t.defined() || (HasPlainMemory(t) && !IsSubclass(t));
      });
  for (const auto& [name, tensor] : own.side) {
    const auto found = other.side.find(name);
    is_plain &= found != other.side.end() && HasPlainMemory(tensor) &&
                !IsSubclass(tensor);
    if (!is_plain) break;
    Operand& side = trial.side_[name] = OfBatch(tensor, found->second);
    if (side.other.defined() && !is_even) side.other = tensor.detach();
  }
  if (!is_plain) return std::nullopt;
  for (size_t index = 0; index < (is_first ? inputs.size() : marks.size());
       ++index) {
    const at::Tensor& input = inputs[index];
    if (is_first || !input.defined()) {
      trial.inputs_.push_back(
          OfBatch(input, is_first ? other.inputs.at(index) : input));
      continue;
    }
    Operand& operand = trial.inputs_.emplace_back(CopyAsLeaf(input));
    operand.note = NoteOf(marks[index], input);
    if (operand.note.reach == RowReach::kNothing || input.dim() == 0) continue;
    const std::optional<RowAxis> axis = operand.note.axis;
    if (!axis || !axis->is_outer || axis->is_guess) return std::nullopt;
    operand.other = MadeUpLike(operand.own);
  }
  return trial;
}

void StageTrial::PadLoneRow() {
  for (auto& [name, side] : side_) {
    if (rows_ > 1 || !side.other.defined() || side.own.dim() != 2 ||
        side.own.size(1) < 2 || side.own.requires_grad() ||
        !absl::StrContains(name, "mask"))
      continue;
    side.other = side.other.clone();
    for (const at::Tensor& mask : {side.own, side.other})
      mask.select(1, 0).zero_();
  }
}

at::Tensor StageTrial::Operand::Make(bool is_joined, RowWatch& watch) const {
  if (!own.defined()) return own;
  const at::Tensor made = is_joined && other.defined()
                              ? at::cat({other, own}, note.axis.value().dim)
                              : own.clone();
  watch.Set(made, note);
  return made;
}

std::optional<Understudy::Result> StageTrial::RunOnce(Understudy& stage,
                                                      StageContext context,
                                                      bool is_joined,
                                                      RowWatch& watch,
                                                      Calm& calm) const {
  const c10::AutoGradMode grad_mode(context.training);
  watch.NextMicrobatch(is_joined ? joined_rows_ : rows_);
  Tensors inputs;
  for (const Operand& each : inputs_)
    inputs.push_back(each.Make(is_joined, watch));
  Batch batch;
  for (const auto& [name, each] : side_)
    batch.side[name] = each.Make(is_joined, watch);
  context.batch = &batch;
  context.recomputing = true;
  const ContextScope scope(context);
  const OperatorTap rows(watch);
  const OperatorTap chance(calm);
  const AssertionGuard guard;
  auto result = stage.Run(inputs, context, /*is_second=*/!is_joined);
  if (!guard.fault().empty()) result.reset();
  return result;
}

StageTrial::Joined StageTrial::Keep(const at::Tensor& output,
                                    const RowWatch& watch) const {
  if (!HasPlainMemory(output) || IsSubclass(output)) return {};
  Joined kept = {output.sizes().vec(), watch.Find(output)};
  if (!output.is_floating_point() || output.numel() == 0) return kept;
  const std::optional<RowAxis> axis = kept.note.axis;
  for (int64_t dim = 0; dim < output.dim(); ++dim) {
    const int64_t size = output.size(dim);
    const bool is_known = axis && axis->dim == dim && axis->is_outer;
    if (is_known ? size % joined_rows_ != 0 : size != joined_rows_) continue;
    const int64_t own = size / joined_rows_ * rows_;
    kept.samples[dim] =
        SampleOf(output.narrow(dim, size - own, own), kTrialSample);
  }
  return kept;
}

// The one dimension that has shrunk, if it has in step with the rows.
std::optional<int64_t> StageTrial::RowDim(const Joined& joined,
                                          const at::Tensor& alone) const {
  for (const auto& [dim, sample] : joined.samples) {
    std::vector<int64_t> sizes = joined.sizes;
    sizes[dim] = sizes[dim] / joined_rows_ * rows_;
    if (alone.defined() && alone.sizes() == sizes) return dim;
  }
  return std::nullopt;
}

absl::StatusOr<RowMarks> StageTrial::Run(
    Understudy& stage, const StageContext& context,
    const std::function<std::string()>& locate) const {
  RowWatch watch(locate);
  Calm calm(watch);
  KnownNumbers& numbers = watch.numbers().emplace();
  std::optional<Understudy::Result> run =
      RunOnce(stage, context, /*is_joined=*/true, watch, calm);
  if (!run) return RowMarks();
  PIPELOOM_RETURN_IF_ERROR(watch.Judge(run->outputs));
  std::vector<Joined> joined;
  for (const at::Tensor& output : std::exchange(run->outputs, {}))
    joined.push_back(Keep(output, watch));

  const bool draws = run->draws;
  numbers.by_site.insert(run->numbers.begin(), run->numbers.end());
  if (draws) numbers.by_site.clear();
  numbers.reason = "takes a factor that changes with their number";
  // A number that the host has read from a row is rounded like the row.
  numbers.tolerance = calm.tolerance();
  calm.BeginSecond(rows_, joined_rows_);
  run = RunOnce(stage, context, /*is_joined=*/false, watch, calm);
  if (run && !run->counters.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it goes by ", run->counters,
        ", now or after a warm-up, which moves on with each microbatch; use "
        "stage_context().step, or turn `check_rows` off"));
  }
  if (!run || run->outputs.size() != joined.size()) return RowMarks();
  PIPELOOM_RETURN_IF_ERROR(watch.Judge(run->outputs));
  for (const auto& [name, kept] : run->numbers) {
    for (const double number : kept) {
      if (numbers.IsNew(name, number, /*is_first=*/false))
        return RefuseRows(absl::StrCat(name, " ", numbers.reason));
    }
  }

  RowMarks marks;
  for (size_t index = 0; index < joined.size(); ++index) {
    const at::Tensor& alone = run->outputs[index];
    const std::optional<int64_t> dim = RowDim(joined[index], alone);
    RowNote& note = joined[index].note;
    if (dim && alone.requires_grad()) {
      note.axis = RowAxis{*dim};
      note.Raise({RowReach::kOwnRow});
    }
    marks.push_back(MarkOf(note));
    if (!dim || draws || calm.is_erratic()) continue;
    const auto judge = [&](absl::Span<const double> values) {
      if (!HalvesDiffer(values, calm.tolerance())) return absl::OkStatus();
      return RefuseRows(
          absl::StrCat("output ", index,
                       " has other values behind other rows than alone, so "
                       "it depends on them, on its place or on their number"));
    };
    const at::Tensor both = at::cat(
        {joined[index].samples.at(*dim), SampleOf(alone, kTrialSample)});
    PIPELOOM_RETURN_IF_ERROR(Audit::Now(both, judge));
  }
  return marks;
}

absl::Status TryModel(Understudy& model, std::vector<Batch> parts, int64_t rows,
                      const std::function<std::string()>& locate) {
  const Call call = {.microbatches = std::move(parts),
                     .options = {.batch_rows = rows},
                     .active = 2};
  const RunningScope running(nullptr);
  const std::optional<StageTrial> trial =
      StageTrial::Of(call, 0, call.microbatch(0).inputs, {}, /*is_first=*/true);
  return trial ? trial->Run(model, {}, locate).status() : absl::OkStatus();
}

}  // namespace pipeloom::internal
