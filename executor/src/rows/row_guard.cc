#include "executor/src/rows/row_guard.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"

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
  kHasZeros = 64
};
constexpr int kMarkShift = 7;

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

absl::Status RefuseRows(const std::string& why) {
  return absl::FailedPreconditionError(absl::StrCat(
      "the batch's rows may act on each other, and a microbatch has only "
      "some: ",
      why,
      ". Make the layer work on each row alone. If it does, or if it may see "
      "one microbatch at a time, turn `check_rows` off"));
}

}  // namespace

// What was not split is the same in every microbatch, and so has no rows.
void RowGuard::SeedBatch(const Call& call, int microbatch) {
  Tensors others;
  ForEachTensor(call.microbatch(microbatch == 0 ? 1 : 0),
                [&](const at::Tensor& each) { others.push_back(each); });
  size_t position = 0;
  ForEachTensor(call.microbatch(microbatch), [&](const at::Tensor& tensor) {
    if (position == others.size()) return;
    const at::Tensor& other = others[position++];
    const bool has_rows = tensor.defined() && tensor.dim() > 0 &&
                          !(Aliases(tensor, other) &&
                            tensor.storage_offset() == other.storage_offset());
    if (has_rows) watch_.value().Set(tensor, {RowReach::kOwnRow, RowAxis()});
  });
}

void RowGuard::Begin(const Call& call, int microbatch, const Tensors& inputs,
                     const RowMarks& marks) {
  const bool has_rows =
      call.is_split ||
      std::ranges::any_of(marks, [](int mark) { return mark != 0; });
  is_watching_ = has_rows &&
                 (is_first_call_ || watches_always_ || wanted_ > 0) &&
                 call.active > 1 && microbatch < call.active;
  if (!is_watching_) return;
  RowWatch& watch = watch_ ? *watch_ : watch_.emplace(locate_);
  const int64_t rows = call.options.batch_rows.value_or(0);
  watch.NextMicrobatch(rows / call.active +
                       (microbatch < rows % call.active ? 1 : 0));
  if (call.is_split) SeedBatch(call, microbatch);
  for (size_t index = 0; index < std::min(inputs.size(), marks.size());
       ++index) {
    if (marks[index] != 0)
      watch.Set(inputs[index], NoteOf(marks[index], inputs[index]));
  }
}

void RowGuard::Tap(std::optional<OperatorTap<RowWatch>>& tap) {
  if (is_watching_) tap.emplace(watch_.value());
}

// A host that has made more or fewer may have skipped a layer.
absl::Status RowGuard::CompareChoices(int depth) {
  for (const auto& [why, choice] : watch_.value().choices()) {
    const auto& [first, first_depth] =
        choices_.try_emplace(why, choice.numbers, depth).first->second;
    if (first.size() == choice.numbers.size() && first != choice.numbers &&
        (!choice.may_be_idle || first_depth != depth))
      return RefuseRows(why);
  }
  return absl::OkStatus();
}

absl::Status RowGuard::End(absl::Span<const at::Tensor> outputs,
                           const Tensors& weights, bool is_novel) {
  if (!is_watching_) {
    // State shows only between two forwards of one call.
    if (is_novel) wanted_ = 3;
    return absl::OkStatus();
  }
  wanted_ = std::max(0, wanted_ - 1);
  const RowWatch& watch = watch_.value();
  watches_always_ |= watch.has_branched();
  for (const at::Tensor& weight : weights) {
    // The first may merge an adapter, once.
    if (watch.is_first() || weight.requires_grad() || !watch.HoldsSum(weight))
      continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the forward adds to the frozen weight ", ToString(SpecOf(weight)),
        ", as for a moving average, and would do so for each microbatch and "
        "not once; do that between steps, or turn `check_rows` off"));
  }
  int depth = 0;
  marks_.clear();
  for (const at::Tensor& output : outputs) {
    const RowNote note = watch.Find(output);
    // A number or a vector without rows is a statistic, or a loss, which has
    // its own checks.
    if (note.reach == RowReach::kLayered ||
        (note.reach == RowReach::kCoupled && (note.axis || output.dim() > 1)))
      return RefuseRows(note.cause->text);
    marks_.push_back(MarkOf(note));
    depth += note.depth;
  }
  return CompareChoices(depth);
}

void RowGuard::EndCall() {
  is_first_call_ &= marks_.empty();
  watch_.reset();
  choices_.clear();
}

}  // namespace pipeloom::internal
