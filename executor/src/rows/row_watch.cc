#include "executor/src/rows/row_watch.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <memory>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

uint64_t DigestOfView(const at::Tensor& tensor) {
  return absl::HashOf(tensor.storage_offset(),
                      absl::MakeConstSpan(tensor.sizes()),
                      absl::MakeConstSpan(tensor.strides()));
}

// Two views of a lone row may differ only in which dimension stands for it.
uint64_t DigestOfTensor(const at::Tensor& tensor) {
  return absl::HashOf(DigestOfView(tensor), tensor.unsafeGetTensorImpl());
}

}  // namespace

void RowWatch::NextMicrobatch(int64_t rows) {
  scene_.rows = rows;
  scene_.is_first = forwards_++ == 0;
  reads_ = {};
  read_numbers_ = {};
  choices_.clear();
  by_node_.clear();
  shapes_.clear();
  last_read_.clear();
  last_branch_ = {};
  const auto cause = std::make_shared<const RowCause>(
      RowCause{.kind = RowCause::Kind::kEarlierMicrobatch});
  memory_.Filter([&](Memory& memory) {
    if (memory.written.reach < RowReach::kOwnRow) return false;
    memory = {.written = {.reach = RowReach::kJoined, .cause = cause}};
    return true;
  });
}

void RowWatch::RecordShape(const at::Tensor& tensor, const RowNote& note) {
  if (!note.axis) return;
  for (int64_t dims = note.axis->dim + 1; dims <= tensor.dim(); ++dims)
    shapes_.insert(
        absl::HashOf(absl::MakeConstSpan(tensor.sizes()).first(dims)));
}

bool RowWatch::FitsRows(at::IntArrayRef sizes) const {
  absl::Span<const int64_t> first = absl::MakeConstSpan(sizes);
  while (!first.empty() && first.back() == 1) first.remove_suffix(1);
  return shapes_.contains(absl::HashOf(first));
}

void RowWatch::Set(const at::Tensor& tensor, const RowNote& note) {
  if (!HasPlainMemory(tensor)) return;
  Memory& memory = memory_[tensor];
  memory.written = {.reach = note.reach, .cause = note.cause};
  RecordShape(tensor, note);
  memory.views[DigestOfView(tensor)] = note;
  memory.views[DigestOfTensor(tensor)] = note;
}

void RowWatch::Forget(const at::Tensor& tensor) { memory_.Erase(tensor); }

RowNote RowWatch::Find(const at::Tensor& tensor) const {
  const Memory* memory = memory_.Find(tensor);
  if (memory == nullptr) return {};
  const auto& views = memory->views;
  auto view = views.find(DigestOfTensor(tensor));
  if (view == views.end()) view = views.find(DigestOfView(tensor));
  RowNote note = view == views.end() ? RowNote() : view->second;
  note.Raise(memory->written);
  note.is_masked |= memory->written.is_masked;
  return note;
}

std::vector<c10::Storage> RowWatch::OwnRows() const {
  return memory_.Where([](const Memory& memory) {
    return memory.written.reach == RowReach::kOwnRow;
  });
}

std::vector<c10::Storage> RowWatch::MadeOfRows() const {
  return memory_.Where([](const Memory& memory) {
    return memory.written.reach >= RowReach::kOwnRow;
  });
}

void RowWatch::Record(const OperatorCall& op, const at::Tensor& result,
                      const RowNote& note) {
  Memory& memory = memory_[result];
  memory.views[DigestOfView(result)] = note;
  memory.views[DigestOfTensor(result)] = note;
  RecordShape(result, note);
  const bool writes = op.handle().schema().is_mutable();
  if (!writes && std::ranges::any_of(op.tensors(), [&](const at::Tensor& each) {
        return Aliases(each, result);
      }))
    return;
  // A buffer that is used again is written to before it is read.
  if (memory.written.Is(RowCause::Kind::kEarlierMicrobatch) &&
      IsOnlyAShape(op, result)) {
    memory.written = {};
    absl::erase_if(memory.views, [](const auto& view) {
      return view.second.Is(RowCause::Kind::kEarlierMicrobatch);
    });
  }
  memory.written.Raise(note);
  memory.written.is_masked |= writes && note.is_masked;
}

void RowWatch::RecordRead(const RowNote& read, const c10::IValue& value) {
  if (read.cause == nullptr || read.cause->text.empty()) return;
  if (read.threshold && value.isBool()) {
    has_branched_ = true;
    last_branch_ = {
        absl::StrCat(read.cause->text,
                     ", and the stage goes by whether that passes ",
                     *read.threshold, ", which differs between microbatches"),
        *read.threshold};
    Choice& choice = choices_[last_branch_.first];
    choice.numbers.push_back(value.toBool() ? 1 : 0);
    choice.may_be_idle = read.Is(RowCause::Kind::kExtreme);
  } else if (value.isDouble() ||
             (value.isInt() && read.reach >= RowReach::kCoupled &&
              !read.axis)) {
    has_read_a_place_ = value.isInt();
    if (value.isDouble()) read_numbers_.Add(value.toDouble(), *read.cause);
    last_read_ = absl::StrCat(read.cause->text,
                              ", and once the host has read that, they meet "
                              "numbers that differ between microbatches");
    choices_.try_emplace(last_read_);
  }
}

// Those that the host picks from rows or makes an index of, after such a read.
void RowWatch::RecordPlaces(const OperatorCall& op, const RowNote& operand) {
  if (last_read_.empty() || !has_read_a_place_) return;
  std::vector<int64_t> places;
  if (operand.axis && op.Is({"select"})) places = {op["index"].toInt()};
  if (operand.axis && op.Is({"roll"})) places = op["shifts"].toIntVector();
  if (const at::Tensor& made = op.tensors()[0];
      op.Is({"lift_fresh"}) && made.is_cpu() && !IsSubclass(made) &&
      made.scalar_type() == at::kLong) {
    const at::Tensor dense = made.contiguous();
    places.assign(dense.const_data_ptr<int64_t>(),
                  dense.const_data_ptr<int64_t>() + dense.numel());
  }
  has_branched_ |= !places.empty();
  std::ranges::copy(places, std::back_inserter(choices_[last_read_].numbers));
}

// A branch only saves work if it goes on to pick the very elements that have
// passed its bound, as a router does, or to clamp them to that.
void RowWatch::ExcuseBranch(const OperatorCall& op,
                            absl::Span<const RowNote> operands) {
  const auto& [why, bound] = last_branch_;
  const auto is_bound = [bound = bound](std::optional<double> number) {
    return number && std::abs(*number) == std::abs(bound);
  };
  const bool clamps = op.Is({"clamp", "clamp_max", "clamp_min"}) &&
                      std::ranges::all_of(op.Numbers(), is_bound);
  const bool picks = op.Is({"_index_put_impl", "index", "index_put",
                            "masked_fill", "nonzero", "where"}) &&
                     std::ranges::any_of(operands, is_bound, &RowNote::bound);
  if (clamps || picks) choices_.erase(why);
}

absl::Status RowWatch::Judge(absl::Span<const at::Tensor> outputs) const {
  for (const at::Tensor& output : outputs) {
    const RowNote note = Find(output);
    // A number or a vector without rows is a statistic, or a loss, which has
    // its own checks. But those see no pairs in one row.
    if (note.reach == RowReach::kLayered ||
        (scene_.rows == 1 && note.is_learnt &&
         note.Is(RowCause::Kind::kPairs)) ||
        (note.reach == RowReach::kCoupled && (note.axis || output.dim() > 1)))
      return RefuseRows(note.cause->text);
  }
  return absl::OkStatus();
}

RowNote RowWatch::Keep(const at::Tensor& tensor) {
  RowNote note = Find(tensor);
  if (!HasPlainMemory(tensor) || IsSubclass(tensor)) return note;
  if (const auto* node = torch::autograd::impl::grad_fn_unsafe(tensor))
    by_node_[{node->sequence_nr(), tensor.output_nr()}] = note;
  return note;
}

std::optional<RowNote> RowWatch::NoteAt(const torch::autograd::Node& node,
                                        uint32_t input) const {
  const auto found = by_node_.find({node.sequence_nr(), input});
  return found == by_node_.end() ? std::nullopt : std::optional(found->second);
}

void RowWatch::See(const OperatorCall& op,
                   const std::vector<c10::IValue>& outputs) {
  c10::SmallVector<RowNote, 4> operands;
  for (const at::Tensor& tensor : op.tensors())
    operands.push_back(Keep(tensor));
  reads_.See(op, operands, outputs, scene_);
  if (op.Is({"randint", "randperm"}) && !outputs.empty())
    return Set(outputs[0].toTensor(), {RowReach::kChance});
  if (!operands.empty()) RecordPlaces(op, operands[0]);
  const std::shared_ptr<const RowCause> of_host = read_numbers_.CauseIn(op);
  if (operands.empty() ||
      (!scene_.numbers && of_host == nullptr &&
       std::ranges::all_of(operands, [](const RowNote& each) {
         return each.reach == RowReach::kNothing;
       })))
    return;
  if (!last_branch_.first.empty()) ExcuseBranch(op, operands);
  if (op.Is({"any"}) && operands[0].axis && !outputs.empty())
    last_any_ = DigestOfTensor(outputs[0].toTensor());
  if (op.Is({"_local_scalar_dense"}) && !outputs.empty()) {
    has_branched_ |= last_any_ == DigestOfTensor(op.tensors()[0]);
    RecordRead(operands[0], outputs[0]);
  }
  // tolist() and numpy() call it.
  if (op.Is({"resolve_neg"})) {
    if (c10::isIntegralType(op.tensors()[0].scalar_type(),
                            /*includeBool=*/false))
      RecordRead(operands[0], int64_t{0});
    return;
  }
  if (op.Is({"allclose"}) && !outputs.empty()) {
    // It reads whether all differences are below a bound.
    RecordRead(NoteOfVerdict(op, operands, scene_), outputs[0]);
  }
  // Without a momentum, batch norm reads its count of calls.
  if (!last_read_.empty() && operands[0].axis &&
      !op.Is({"batch_norm", "instance_norm"})) {
    std::vector<double>& numbers = choices_[last_read_].numbers;
    std::ranges::copy_if(
        op.Numbers(), std::back_inserter(numbers),
        [](double each) { return std::abs(each - std::round(each)) > 0; });
  }
  int position = 0;
  for (const at::Tensor& result : op.Results(outputs)) {
    // A list's tensors are not each of all its operands.
    if (outputs.empty() || !HasPlainMemory(result)) continue;
    RowNote note = DeriveNote(op, operands, result, position++, scene_);
    if (of_host != nullptr) {
      note.Raise({.reach = note.axis ? RowReach::kCoupled : RowReach::kJoined,
                  .cause = of_host});
    }
    Record(op, result, note);
  }
}

}  // namespace pipeloom::internal
