#include "executor/src/rows/row_guard.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>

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

}  // namespace

void RowGuard::Begin(const Call& call, const StageContext& context,
                     const Tensors& inputs, const RowMarks& marks, Taps& taps) {
  const int microbatch = context.microbatch;
  const bool has_rows =
      call.is_split ||
      std::ranges::any_of(marks, [](int mark) { return mark != 0; });
  is_watching_ = has_rows &&
                 (is_first_call_ || watches_always_ || wanted_ > 0) &&
                 call.active > 1 && microbatch < call.active;
  const bool is_first = !std::exchange(has_begun_, true);
  if (is_watching_) Watch(call, context, inputs, marks, taps);
  if (is_watching_ || (is_first && has_rows && call.active > 1))
    taps.census.emplace(census_);
}

// The buffers of one number that the call's first forward has added to.
void RowGuard::ShowCounters() {
  RowWatch& watch = watch_.value();
  for (const at::Tensor& buffer : stage_.buffers) {
    if (watched_ == 2 && buffer.numel() == 1 && effects_.HoldsSum(buffer) &&
        watch.Find(buffer).reach == RowReach::kNothing)
      counters_.push_back(buffer);
  }
  for (const at::Tensor& buffer : counters_) {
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
      watched_ < kMostCandidates && context.input_labels.empty())
    trial_ = StageTrial::Of(call, microbatch, inputs, marks, stage_.index == 0);
  if (trial_) stage_.understudy->Prepare(microbatch);
  ++watched_;
  RowWatch& watch = watch_ ? *watch_ : watch_.emplace(locate_);
  ShowRows(watch, call, microbatch, inputs, marks);
  ShowCounters();
  effects_ = {};
  for (const at::Tensor& input : inputs) effects_.Lend(input);
  for (const at::Tensor& weight : stage_.parameters) effects_.Lend(weight);
  for (const at::Tensor& buffer : stage_.buffers) {
    if (buffer.numel() <= kMostCopied) effects_.Lend(buffer);
  }
  draws_.NextMicrobatch(microbatch, watch);
  taps.draws.emplace(draws_);
  taps.rows.emplace(watch);
  taps.effects.emplace(effects_);
}

absl::Status RowGuard::CompareChoices(int depth) {
  for (const auto& [why, choice] : watch_.value().choices()) {
    const auto& [first, first_depth] =
        choices_.try_emplace(why, choice.numbers, depth).first->second;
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
  const bool is_pure = stage_.understudy->IsRepeatable() && effects_.is_pure();
  if (!is_pure || !tried_.emplace(footprint, kinds_).second) trial_.reset();
  // A first forward may have set something up.
  may_try_ = is_pure ? tried_.size() < kMostStageTrials : watched_ == 1;
}

absl::Status RowGuard::End(absl::Span<const at::Tensor> outputs,
                           Footprint footprint, bool is_novel) {
  is_novel |= std::exchange(kinds_, census_.kinds()) != census_.kinds();
  if (!is_watching_) {
    // State shows only between two forwards of one call.
    if (is_novel) wanted_ = 3;
    return absl::OkStatus();
  }
  wanted_ = std::max(0, wanted_ - 1);
  const RowWatch& watch = watch_.value();
  watches_always_ |= watch.has_branched();
  PIPELOOM_RETURN_IF_ERROR(edits_.Check(stage_.parameters, effects_, audit_));
  PIPELOOM_RETURN_IF_ERROR(watch.Judge(outputs));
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

absl::Status RowGuard::Try(const StageContext& context) {
  const StageTrial trial = std::exchange(trial_, std::nullopt).value();
  std::vector<std::pair<at::Tensor, at::Tensor>> edited;
  for (const at::Tensor& weight : stage_.parameters) {
    if (effects_.HasSet(weight))
      edited.emplace_back(weight.variable_data(), weight.detach().clone());
  }
  PIPELOOM_ASSIGN_OR_RETURN(
      tried_marks_, trial.Run(*stage_.understudy, context, locate_, &audit_));
  for (const auto& [weight, values] : edited) weight.copy_(values);
  may_try_ &= !tried_marks_.empty();
  return absl::OkStatus();
}

void RowGuard::EndCall() {
  is_first_call_ &= marks_.empty();
  is_watching_ = false;
  watched_ = 0;
  effects_ = {};
  counters_.clear();
  edits_ = {};
  draws_ = {};
  has_begun_ = false;
  watch_.reset();
  choices_.clear();
}

}  // namespace pipeloom::internal
