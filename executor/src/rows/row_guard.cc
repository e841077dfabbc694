#include "executor/src/rows/row_guard.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "executor/src/rows/row_marks.h"
#include "executor/src/run/replay.h"
#include "pipeloom/ir/status_macros.h"

namespace pipeloom::internal {
namespace {

// A stage with a router may have another footprint in every forward.
constexpr size_t kMostStageTrials = 4;
// So many of a call's forwards are made ready for one.
constexpr int kMostCandidates = 8;
// The first forwards may set something up, or compile.
constexpr int kMostSetUps = 2;

}  // namespace

void RowGuard::Begin(const Call& call, const StageContext& context,
                     const Tensors& inputs, const RowMarks& marks, Taps& taps) {
  const int microbatch = context.microbatch;
  const bool has_rows =
      call.is_split ||
      std::ranges::any_of(marks, [](int mark) { return mark != 0; });
  // Static shapes are the same in all microbatches.
  inputs_await_variety_ = options_.shapes == Shapes::kDynamic &&
                          std::ranges::any_of(marks, internal::AwaitsVariety);
  call_->is_watching =
      has_rows &&
      (is_first_call_ || watches_always_ || wanted_ > 0 || AwaitsVariety()) &&
      call.active > 1 && microbatch < call.active;
  const bool is_first = !std::exchange(call_->has_begun, true);
  if (call_->is_watching) Watch(call, context, inputs, marks, taps);
  if (call_->is_watching || (is_first && has_rows && call.active > 1))
    taps.census.emplace(census_);
}

// The buffers of one number that the call's first forward has added to.
void RowGuard::ShowCounters() {
  RowWatch& watch = call_->watch.value();
  for (const at::Tensor& buffer : stage_.buffers) {
    if (call_->watched == 2 && buffer.numel() == 1 &&
        call_->effects.HoldsSum(buffer) &&
        watch.Find(buffer).reach == RowReach::kNothing)
      call_->counters.push_back(buffer);
  }
  for (const at::Tensor& buffer : call_->counters) {
    watch.Set(buffer, {.reach = RowReach::kJoined,
                       .cause = std::make_shared<const RowCause>(RowCause{
                           .text = "it goes by a buffer that counts its calls, "
                                   "and so moves on with each microbatch where "
                                   "stage_context().step would not"})});
  }
}

void RowGuard::Watch(const Call& call, const StageContext& context,
                     const Tensors& inputs, const RowMarks& marks, Taps& taps) {
  const int microbatch = context.microbatch;
  // A label may say anything of the rows that it came with.
  if (stage_.understudy && may_try_ && (is_first_call_ || wanted_ > 0) &&
      call_->watched < kMostCandidates && context.input_labels.empty())
    trial_ = StageTrial::Of(call, microbatch, inputs, marks, stage_.index == 0);
  if (trial_) {
    trial_->PadLoneRow();
    stage_.understudy->Prepare(microbatch);
  }
  input_marks_ = absl::HashOf(absl::MakeConstSpan(marks));
  ++call_->watched;
  RowWatch& watch =
      call_->watch ? *call_->watch : call_->watch.emplace(options_.locate);
  ShowRows(watch, call, microbatch, inputs, marks);
  ShowCounters();
  call_->effects = {};
  for (const at::Tensor& input : inputs) call_->effects.Lend(input);
  for (const at::Tensor& weight : stage_.parameters)
    call_->effects.Lend(weight);
  for (const at::Tensor& buffer : stage_.buffers) {
    if (buffer.numel() <= kMostCopied) call_->effects.Lend(buffer);
  }
  call_->draws.NextMicrobatch(microbatch, watch);
  taps.draws.emplace(call_->draws);
  leftovers_.Begin(context, inputs, watch, stage_.buffers);
  taps.leftovers.emplace(leftovers_);
  call_->tables.reset();
  if (RowsIn(call, microbatch) == 1)
    taps.tables.emplace(call_->tables.emplace(call, microbatch));
  taps.rows.emplace(watch);
  taps.effects.emplace(call_->effects);
}

absl::Status RowGuard::CompareChoices(int depth) {
  for (const auto& [why, choice] : call_->watch.value().choices()) {
    const auto& [first, first_depth] =
        call_->choices.try_emplace(why, choice.numbers, depth).first->second;
    // A host that has made more or fewer may have skipped a layer, or have left
    // a loop.
    const auto [theirs, ours] = std::ranges::mismatch(first, choice.numbers);
    if (theirs != first.end() && ours != choice.numbers.end() &&
        (choice.may_be_idle ? first_depth != depth
                            : first.size() == choice.numbers.size()))
      return RefuseRows(why);
  }
  return absl::OkStatus();
}

void RowGuard::ConfirmTrial(Footprint footprint) {
  const bool is_pure =
      stage_.understudy->IsRepeatable(call_->effects.has_collectives()) &&
      call_->effects.is_pure();
  if (!is_pure || !tried_.emplace(footprint, kinds_, input_marks_).second)
    trial_.reset();
  if (!is_pure) ++with_effects_;
  may_try_ = tried_.size() < kMostStageTrials && with_effects_ <= kMostSetUps;
}

absl::Status RowGuard::End(absl::Span<const at::Tensor> outputs,
                           Footprint footprint, bool is_novel) {
  is_novel |= std::exchange(kinds_, census_.kinds()) != census_.kinds();
  if (!call_->is_watching) {
    // State shows only between two forwards of one call.
    if (is_novel) wanted_ = 3;
    return absl::OkStatus();
  }
  wanted_ = std::max(0, wanted_ - 1);
  const RowWatch& watch = call_->watch.value();
  watches_always_ |= watch.has_branched();
  PIPELOOM_RETURN_IF_ERROR(
      call_->edits.Check(stage_.parameters, call_->effects, audit_));
  watches_always_ |= call_->edits.may_move_later();
  PIPELOOM_RETURN_IF_ERROR(watch.Judge(outputs));
  PIPELOOM_RETURN_IF_ERROR(reads_.Add(watch.reads()));
  if (trial_) ConfirmTrial(footprint);
  int depth = 0;
  marks_.clear();
  has_sight_ = true;
  for (const at::Tensor& output : outputs) {
    const RowNote note = watch.Find(output);
    marks_.push_back(MarkOf(note));
    depth += note.depth;
    has_sight_ &= note.axis || !output.defined() || !output.requires_grad();
  }
  return CompareChoices(depth);
}

absl::Status RowGuard::CheckResults(const Tensors& results) {
  if (!call_->is_watching) return absl::OkStatus();
  PIPELOOM_RETURN_IF_ERROR(call_->draws.status());
  if (call_->tables) PIPELOOM_RETURN_IF_ERROR(call_->tables->status());
  return leftovers_.End(results, call_->watch.value(), stage_.buffers,
                        call_->effects.has_collectives());
}

absl::Status RowGuard::Try(const StageContext& context) {
  const StageTrial trial = std::exchange(trial_, std::nullopt).value();
  std::vector<std::pair<at::Tensor, at::Tensor>> edited;
  for (const at::Tensor& weight : stage_.parameters) {
    if (call_->effects.HasSet(weight))
      edited.emplace_back(weight.variable_data(), weight.detach().clone());
  }
  PIPELOOM_ASSIGN_OR_RETURN(
      tried_marks_, trial.Run(*stage_.understudy, context, options_.locate));
  for (const auto& [weight, values] : edited) weight.copy_(values);
  may_try_ &= !tried_marks_.empty();
  return absl::OkStatus();
}

RowMarks RowGuard::marks() const {
  RowMarks marks = tried_marks_.size() == marks_.size() ? tried_marks_ : marks_;
  if (AwaitsVariety())
    std::ranges::transform(marks, marks.begin(), AwaitingVariety);
  return marks;
}

void RowGuard::EndCall() {
  reads_.EndCall();
  is_first_call_ &= marks_.empty();
  call_ = std::make_unique<InCall>();
}

}  // namespace pipeloom::internal
