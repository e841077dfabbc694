#include "executor/src/rows/row_marks.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>

namespace pipeloom::internal {
namespace {

// A mark has these bits, and above them the rows' dimension plus one.
enum MarkBits {
  kOfRows = 1,
  kOfSeveral = 2,
  kIsOuter = 4,
  kIsGuess = 8,
  kIsShuffled = 16,
  kIsMasked = 32,
  kHasZeros = 64,
  kAwaitsVariety = 128
};
constexpr int kMarkShift = 8;

}  // namespace

int MarkOf(const RowNote& note) {
  const RowAxis axis = note.axis.value_or(RowAxis{-1, false});
  return (note.reach >= RowReach::kOwnRow ? kOfRows : 0) |
         (note.reach >= RowReach::kJoined ? kOfSeveral : 0) |
         (axis.is_outer ? kIsOuter : 0) | (axis.is_guess ? kIsGuess : 0) |
         (note.is_shuffled ? kIsShuffled : 0) |
         (note.is_masked ? kIsMasked : 0) |
         (note.has_zero_padding ? kHasZeros : 0) |
         static_cast<int>(axis.dim + 1) << kMarkShift;
}

RowNote NoteOf(int mark, const at::Tensor& tensor) {
  RowNote note = {.is_shuffled = (mark & kIsShuffled) != 0,
                  .is_masked = (mark & kIsMasked) != 0,
                  .has_zero_padding = (mark & kHasZeros) != 0};
  if ((mark & kOfRows) != 0) note.reach = RowReach::kOwnRow;
  if ((mark & kOfSeveral) != 0) {
    note.reach = RowReach::kJoined;
    note.cause = std::make_shared<const RowCause>(RowCause{
        .text = "it applies a statistic of them from an earlier stage"});
  }
  const int dim = (mark >> kMarkShift) - 1;
  if (dim >= 0 && tensor.defined() && dim < tensor.dim())
    note.axis = {dim, (mark & kIsOuter) != 0, (mark & kIsGuess) != 0};
  return note;
}

int AwaitingVariety(int mark) { return mark != 0 ? mark | kAwaitsVariety : 0; }

bool AwaitsVariety(int mark) { return (mark & kAwaitsVariety) != 0; }

int64_t RowsIn(const Call& call, int microbatch) {
  const int64_t rows = call.options.batch_rows.value_or(0);
  return rows / call.active + (microbatch < rows % call.active ? 1 : 0);
}

bool HasLongerTarget(const Call& call, int microbatch) {
  const int64_t rows = RowsIn(call, microbatch);
  return rows > 0 && RowsOf(call.microbatch(microbatch).targets) > rows;
}

absl::Status CheckTargetOrder(const Call& call, int microbatch,
                              const Tensors& outputs, const RowMarks& marks) {
  if (marks.empty() || !outputs[0].defined() || outputs[0].dim() == 0 ||
      !HasLongerTarget(call, microbatch))
    return absl::OkStatus();
  const RowNote note = NoteOf(marks[0], outputs[0]);
  if (note.reach == RowReach::kNothing ||
      (note.axis && note.axis->dim == 0 && note.axis->is_outer))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the target has several entries for each of the batch's rows, and the "
      "outputs are not seen to have those row after row, so a microbatch could "
      "meet other rows' targets; give the target the rows as its first "
      "dimension, and reorder it in the loss function");
}

bool AreParts(const at::Tensor& tensor, const at::Tensor& other) {
  return tensor.defined() && tensor.dim() > 0 &&
         !(Aliases(tensor, other) &&
           tensor.storage_offset() == other.storage_offset());
}

Tensors SplitParts(const Call& call, int microbatch) {
  if (!call.is_split) return {};
  Tensors others;
  ForEachTensor(call.microbatch(microbatch == 0 ? 1 : 0),
                [&](const at::Tensor& each) { others.push_back(each); });
  Tensors parts;
  size_t position = 0;
  ForEachTensor(call.microbatch(microbatch), [&](const at::Tensor& tensor) {
    if (position == others.size()) return;
    if (AreParts(tensor, others[position++])) parts.push_back(tensor);
  });
  return parts;
}

void ShowRows(RowWatch& watch, const Call& call, int microbatch,
              const Tensors& inputs, const RowMarks& marks) {
  watch.NextMicrobatch(RowsIn(call, microbatch));
  for (const at::Tensor& part : SplitParts(call, microbatch))
    watch.Set(part, {RowReach::kOwnRow, RowAxis()});
  for (size_t index = 0; index < std::min(inputs.size(), marks.size());
       ++index) {
    if (marks[index] != 0)
      watch.Set(inputs[index], NoteOf(marks[index], inputs[index]));
  }
}

}  // namespace pipeloom::internal
