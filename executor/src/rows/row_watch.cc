#include "executor/src/rows/row_watch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// A compiler's stand-ins have no sizes to ask for.
bool CanFollow(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_meta() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

uint64_t DigestOfView(const at::Tensor& tensor) {
  return absl::HashOf(tensor.storage_offset(),
                      absl::MakeConstSpan(tensor.sizes()),
                      absl::MakeConstSpan(tensor.strides()));
}

// Two views of a lone row may differ only in which dimension stands for it.
uint64_t DigestOfTensor(const at::Tensor& tensor) {
  return absl::HashOf(DigestOfView(tensor), tensor.unsafeGetTensorImpl());
}

bool IsInteger(const at::Tensor& tensor) {
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false);
}

bool HasCause(const RowNote& note, RowCause::Kind kind) {
  return note.cause != nullptr && note.cause->kind == kind;
}

void Raise(RowNote& note, const RowNote& other) {
  if (other.reach <= note.reach) return;
  note.reach = other.reach;
  note.cause = other.cause;
}

// Whether it says where other operands' elements go, and is not computed with.
bool IsAddress(const OperatorCall& op, size_t operand) {
  const OperatorKind kind = KindOf(op.handle());
  return operand > 0 && (kind == OperatorKind::kIndex ||
                         (IsInteger(op.tensors()[operand]) &&
                          kind != OperatorKind::kBroadcast &&
                          !op.handle().hasTag(at::Tag::pointwise) &&
                          !op.Is({"cat", "embedding", "stack"})));
}

// Whether the operand's values play no part in the result.
bool IsOnlyAShape(const OperatorCall& op, const at::Tensor& operand) {
  const c10::IValue out = op["out"];
  return op.name().ends_with("_like") || op.name().starts_with("new_") ||
         (out.isTensor() && out.toTensor().is_same(operand) &&
          std::ranges::count_if(op.tensors(),
                                [&](const at::Tensor& each) {
                                  return each.is_same(operand);
                                }) == 1) ||
         (op.Is({"copy", "fill", "zero"}) && operand.is_same(op.tensors()[0]));
}

// Chooses among the places to which the operands' rows have gone.
class AxisChoice {
 public:
  explicit AxisChoice(const at::Tensor& result) : result_(result) {}

  // Returns whether these rows lie across those of an earlier operand.
  bool Add(RowAxis axis, bool is_broadcast) {
    const bool is_sure = result_.size(axis.dim) > 1 && !is_broadcast
                             ? true
                             : !axis.is_guess && axis.is_outer;
    const bool crosses = is_sure && sure_dim_.value_or(axis.dim) != axis.dim;
    if (is_sure && !sure_dim_) sure_dim_ = axis.dim;
    if (!is_broadcast && (!best_ || MeritOf(axis) > MeritOf(*best_)))
      best_ = axis;
    return crosses;
  }
  std::optional<RowAxis> best() const { return best_; }

 private:
  std::pair<bool, bool> MeritOf(RowAxis axis) const {
    return {!axis.is_guess || result_.size(axis.dim) > 1, axis.is_outer};
  }

  const at::Tensor& result_;
  std::optional<RowAxis> best_;
  std::optional<int64_t> sure_dim_;
};

}  // namespace

void RowWatch::NextMicrobatch(bool may_be_lone) {
  may_be_lone_ = may_be_lone;
  choices_.clear();
  numbers_since_read_ = nullptr;
  absl::erase_if(memory_, [](const auto& entry) {
    return entry.second.storage.expired() ||
           entry.second.written.reach < RowReach::kOwnRow;
  });
  const auto cause = std::make_shared<const RowCause>(
      RowCause{.kind = RowCause::Kind::kEarlierMicrobatch});
  for (auto& [address, memory] : memory_) {
    memory.written = {.reach = RowReach::kJoined, .cause = cause};
    memory.views.clear();
  }
}

RowWatch::Memory& RowWatch::MemoryOf(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return memory_
      .try_emplace(storage.unsafeGetStorageImpl(),
                   Memory{storage.getWeakStorageImpl()})
      .first->second;
}

void RowWatch::Set(const at::Tensor& tensor, const RowNote& note) {
  if (!CanFollow(tensor)) return;
  Memory& memory = MemoryOf(tensor);
  memory.written = {.reach = note.reach, .cause = note.cause};
  memory.views[DigestOfView(tensor)] = note;
  memory.views[DigestOfTensor(tensor)] = note;
}

RowNote RowWatch::Find(const at::Tensor& tensor) const {
  if (!CanFollow(tensor)) return {};
  const auto memory = memory_.find(tensor.storage().unsafeGetStorageImpl());
  if (memory == memory_.end()) return {};
  const auto& views = memory->second.views;
  auto view = views.find(DigestOfTensor(tensor));
  if (view == views.end()) view = views.find(DigestOfView(tensor));
  RowNote note = view == views.end() ? RowNote() : view->second;
  Raise(note, memory->second.written);
  return note;
}

std::shared_ptr<const RowCause> RowWatch::Blame(const OperatorCall& op,
                                                size_t operand,
                                                std::string_view verb) const {
  using enum RowCause::Kind;
  const at::Tensor& tensor = op.tensors()[operand];
  const std::string place = locate_ ? locate_() : "";
  return std::make_shared<const RowCause>(RowCause{
      op.Is({"nonzero"}) ? kList
      : IsInteger(tensor) && op.Is({"amax", "amin", "aminmax", "max", "min"})
          ? kExtreme
          : kOperator,
      absl::StrCat(op.name(), place.empty() ? "" : " in ", place, " ",
                   std::string(verb))});
}

// The first result of a sort has the values, which have only moved.
RowNote RowWatch::Derive(const OperatorCall& op, const Notes& operands,
                         const at::Tensor& result, bool is_first) const {
  using enum RowReach;
  const OperatorKind kind = KindOf(op.handle());
  RowNote note;
  AxisChoice axes(result);
  bool takes_rows = false;
  const auto raise = [&](RowReach reach, size_t operand,
                         std::string_view verb) {
    if (note.reach < reach) Raise(note, {reach, {}, Blame(op, operand, verb)});
  };
  for (size_t index = 0; index < operands.size(); ++index) {
    RowNote operand = operands[index];
    const at::Tensor& tensor = op.tensors()[index];
    if (operand.reach == kNothing || IsOnlyAShape(op, tensor)) continue;
    const bool is_address = IsAddress(op, index);
    if (is_address && operand.reach == kJoined)
      operand = {kOwnRow, operand.axis};
    if (HasCause(operand, RowCause::Kind::kEarlierMicrobatch) &&
        operand.cause->text.empty() && !Aliases(tensor, result)) {
      operand.cause =
          Blame(op, index, "takes what an earlier microbatch has left");
    }
    Raise(note, operand);
    if (!operand.axis) {
      takes_rows |= operand.reach == kOwnRow && !is_address;
      continue;
    }
    const RowFate fate =
        FateOfRows(op, index, *operand.axis, result, may_be_lone_);
    if (fate.joins && !(op.Is({"sort"}) && is_first && IsInteger(result)))
      raise(op.Is({"topk"}) ? kCoupled : kJoined, index,
            kind == OperatorKind::kAttention || kind == OperatorKind::kRecurrent
                ? "takes them for time, as under batch_first=False"
                : "works across them");
    if (fate.is_indexed && operands.size() == 2 && operands[1].reach == kChance)
      raise(kCoupled, index, "takes them at random");
    if (kind == OperatorKind::kPart &&
        HasCause(operand, RowCause::Kind::kList) && op.Is({"slice"}) &&
        result.size(operand.axis->dim) < tensor.size(operand.axis->dim))
      raise(kCoupled, index, "keeps only some of a list over all of them");
    if (fate.axis && axes.Add(*fate.axis, tensor.size(operand.axis->dim) == 1 &&
                                              result.size(fate.axis->dim) > 1 &&
                                              fate.axis->is_outer ==
                                                  operand.axis->is_outer &&
                                              kind != OperatorKind::kFlatten &&
                                              kind != OperatorKind::kReshape))
      raise(kCoupled, index,
            "sets one tensor's rows across another's, as when an input is "
            "split that should be a pipeloom.Whole");
  }
  note.axis = axes.best();
  if (note.reach == kJoined && (note.axis || takes_rows) && !IsInteger(result))
    note.reach = kCoupled;
  if (note.reach == kCoupled &&
      (kind == OperatorKind::kProduct || op.Is({"convolution"})) &&
      std::ranges::count(operands, kNothing, &RowNote::reach) > 0)
    note.reach = kLayered;
  if (op.Is({"ge", "gt", "le", "lt"}) && result.numel() == 1 &&
      HasCause(note, RowCause::Kind::kExtreme))
    note.threshold = NumberOf(op["other"]);
  return note;
}

void RowWatch::Record(const OperatorCall& op, const at::Tensor& result,
                      const RowNote& note) {
  Memory& memory = MemoryOf(result);
  memory.views[DigestOfView(result)] = note;
  memory.views[DigestOfTensor(result)] = note;
  const bool writes = op.handle().schema().is_mutable();
  if (!writes && std::ranges::any_of(op.tensors(), [&](const at::Tensor& each) {
        return Aliases(each, result);
      }))
    return;
  // A buffer that is used again is written to before it is read.
  if (HasCause(memory.written, RowCause::Kind::kEarlierMicrobatch) &&
      IsOnlyAShape(op, result)) {
    memory.written = {};
    absl::erase_if(memory.views, [](const auto& view) {
      return HasCause(view.second, RowCause::Kind::kEarlierMicrobatch);
    });
  }
  Raise(memory.written, note);
}

void RowWatch::RecordRead(const RowNote& read, const c10::IValue& value) {
  if (read.cause == nullptr || read.cause->text.empty()) return;
  if (read.threshold && value.isBool()) {
    has_branched_ = true;
    choices_[absl::StrCat(read.cause->text,
                          ", and the stage goes by whether that passes ",
                          *read.threshold,
                          ", which differs between microbatches")]
        .push_back(value.toBool() ? 1 : 0);
  } else if (value.isDouble()) {
    numbers_since_read_ = &choices_[absl::StrCat(
        read.cause->text,
        ", and once the host has read that, they meet numbers that differ "
        "between microbatches")];
  }
}

void RowWatch::See(const OperatorCall& op,
                   const std::vector<c10::IValue>& outputs) {
  Notes operands;
  for (const at::Tensor& tensor : op.tensors())
    operands.push_back(Find(tensor));
  if (std::ranges::all_of(operands, [](const RowNote& each) {
        return each.reach == RowReach::kNothing;
      })) {
    if (op.Is({"randint", "randperm"}) && !outputs.empty())
      Set(outputs[0].toTensor(), {RowReach::kChance});
    return;
  }
  if (op.Is({"_local_scalar_dense"}) && !outputs.empty())
    RecordRead(operands[0], outputs[0]);
  if (numbers_since_read_ != nullptr && operands[0].axis) {
    std::ranges::copy_if(
        op.Numbers(), std::back_inserter(*numbers_since_read_),
        [](double each) { return std::abs(each - std::round(each)) > 0; });
  }
  bool is_first = true;
  const auto follow = [&](const c10::IValue& output) {
    if (!output.isTensor() || !CanFollow(output.toTensor())) return;
    const at::Tensor& result = output.toTensor();
    Record(op, result,
           Derive(op, operands, result, std::exchange(is_first, false)));
  };
  for (const c10::IValue& output : outputs) {
    if (output.isList()) std::ranges::for_each(output.toListRef(), follow);
    follow(output);
  }
}

}  // namespace pipeloom::internal
