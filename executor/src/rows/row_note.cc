#include "executor/src/rows/row_note.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "executor/src/rows/row_padding.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

bool IsInteger(const at::Tensor& tensor) {
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false);
}

class NoteDerivation {
 public:
  NoteDerivation(const OperatorCall& op, absl::Span<const RowNote> operands,
                 const at::Tensor& result, int position, RowScene& scene)
      : op_(op),
        kind_(KindOf(op.handle())),
        operands_(operands),
        result_(result),
        position_(position),
        scene_(scene) {}

  RowNote Derive() && {
    for (size_t index = 0; index < operands_.size(); ++index) {
      const at::Tensor& tensor = op_.tensors()[index];
      if (IsOnlyAShape(op_, tensor)) continue;
      note_.is_learnt |= operands_[index].is_learnt || tensor.requires_grad();
      if (operands_[index].reach != kNothing) Take(index);
    }
    FollowParts();
    CheckNumbers();
    if (kind_ == OperatorKind::kPad && position_ == 0)
      note_.axis = RowAxis{op_["batch_first"].toBool() ? 0 : 1, false};
    if (has_shuffled_ && has_ordered_ && !op_.Is({"cat", "stack"}))
      Blame(kCoupled, "takes them beside others in another order");
    note_.is_shuffled |= has_shuffled_ && !has_ordered_;
    if (note_.reach == kJoined && (note_.axis || has_lost_rows_) &&
        !IsInteger(result_))
      note_.reach = kCoupled;
    // A choice by a statistic of values is no router's address.
    if (note_.reach == kJoined && IsInteger(result_) &&
        operands_[0].reach == kJoined && op_.tensors()[0].is_floating_point() &&
        op_.Is({"argmax", "argmin", "max", "min", "sort", "topk"}))
      note_.reach = kCoupled;
    if (note_.reach == kCoupled &&
        (kind_ == OperatorKind::kProduct || op_.Is({"convolution"})) &&
        std::ranges::count(operands_, kNothing, &RowNote::reach) > 0)
      note_.reach = kLayered;
    if (op_.Is({"ge", "gt", "le", "lt"}) && result_.numel() == 1 &&
        (note_.Is(RowCause::Kind::kLongest) ||
         note_.Is(RowCause::Kind::kExtreme)))
      note_.threshold = NumberOf(op_["other"]);
    FollowVerdict();
    return std::move(note_);
  }

 private:
  using enum RowReach;

  std::shared_ptr<const RowCause> CauseOf(
      const char* verb, RowCause::Kind kind = RowCause::Kind::kOperator) const {
    using enum RowCause::Kind;
    if (op_.Is({"nonzero"})) kind = kList;
    if (op_.Is({"all", "any"}) ||
        (op_.Is({"amax", "amin", "max", "min"}) && result_.is_floating_point()))
      kind = kExtreme;
    if (op_.Is({"amax", "amin", "max", "min"}) && IsInteger(op_.tensors()[0]))
      kind = kLongest;
    return std::make_shared<const RowCause>(
        RowCause{kind, absl::StrCat(SiteOf(op_, scene_), " ", verb)});
  }

  void Blame(RowReach reach, const char* verb,
             RowCause::Kind kind = RowCause::Kind::kOperator) {
    if (note_.reach < reach) note_.Raise({reach, {}, CauseOf(verb, kind)});
  }

  // Whether it says where other operands' elements go, and is not computed
  // with.
  bool IsAddress(size_t index) const {
    return index > 0 &&
           (kind_ == OperatorKind::kIndex ||
            (IsInteger(op_.tensors()[index]) && !IsPointwise(op_) &&
             !op_.Is({"cat", "embedding", "stack"})));
  }

  // Whether the dimension is the rows and nothing else.
  bool IsExact(const at::Tensor& tensor, RowAxis axis) const {
    return axis.is_outer && tensor.size(axis.dim) == scene_.rows;
  }

  void Take(size_t index) {
    RowNote operand = operands_[index];
    const at::Tensor& tensor = op_.tensors()[index];
    const bool is_address = IsAddress(index);
    if (is_address && operand.reach == kJoined)
      operand = {kOwnRow, operand.axis};
    if (operand.Is(RowCause::Kind::kEarlierMicrobatch) &&
        operand.cause->text.empty() && !Aliases(tensor, result_))
      operand.cause = CauseOf("takes what an earlier microbatch has left");
    note_.Raise(operand);
    note_.depth = std::max(note_.depth, operand.depth + 1);
    FollowMask(op_, operands_, index, result_, note_);
    if (!operand.axis) {
      has_lost_rows_ |= operand.reach == kOwnRow && !is_address;
      return;
    }
    const RowFate fate =
        FateOfRows(op_, index, *operand.axis, result_, scene_.rows <= 1);
    if (fate.joins) Join(index);
    if (index == 0) CheckLengths(operand, tensor);
    if (fate.axis) Place(fate);
    if (kind_ == OperatorKind::kPart || op_.Is({"select", "unbind"})) {
      if (!fate.axis) TakePart(operand, tensor);
    }
    if (fate.is_indexed && operands_.size() == 2) {
      LookUp(tensor, *operand.axis);
    } else if (fate.axis && !is_address) {
      has_shuffled_ |= operand.is_shuffled;
      has_ordered_ |= !operand.is_shuffled && operand.axis->is_outer;
    }
  }

  void Join(size_t index) {
    if (kind_ == OperatorKind::kAttention && index > 2)
      return Blame(kJoined,
                   "has a mask that was split, and should be a pipeloom.Whole");
    if (kind_ == OperatorKind::kAttention || kind_ == OperatorKind::kRecurrent)
      return Blame(kJoined, "takes them for time, as under batch_first=False");
    // Sorted keys have only moved, as the rows that a router sorts by them do.
    if (op_.Is({"sort"}) && position_ == 0 && IsInteger(result_)) return;
    Blame(op_.Is({"topk"}) ? kCoupled : kJoined, "works across them");
  }

  // Chooses among the places to which the operands' rows have gone.
  void Place(const RowFate& fate) {
    const RowAxis axis = fate.axis.value();
    const bool is_long = result_.size(axis.dim) > 1 && !fate.is_broadcast;
    if ((is_long || (!axis.is_guess && axis.is_outer)) &&
        std::exchange(sure_dim_, axis.dim).value_or(axis.dim) != axis.dim) {
      Blame(kCoupled,
            fate.is_broadcast || has_broadcast_
                ? "spreads one over another dimension, as when a table is "
                  "split that should be a pipeloom.Whole"
                : "sets each against the others",
            RowCause::Kind::kPairs);
    }
    has_broadcast_ |= fate.is_broadcast;
    const std::pair merit(is_long || !axis.is_guess, axis.is_outer);
    if (fate.is_broadcast || (note_.axis && merit <= merit_)) return;
    note_.axis = axis;
    merit_ = merit;
  }

  void TakePart(const RowNote& operand, const at::Tensor& tensor) {
    const RowAxis axis = operand.axis.value();
    if (operand.Is(RowCause::Kind::kList) && op_.Is({"slice"}) &&
        (result_.numel() < tensor.numel() || op_.HasIdleCap()))
      Blame(kCoupled, "keeps only some of a list over all of them");
    if (!IsExact(tensor, axis) || tensor.stride(axis.dim) == 0) return;
    note_.first_row = (result_.storage_offset() - tensor.storage_offset()) /
                      tensor.stride(axis.dim);
  }

  // By one index. One that the rows have given is a router's.
  void LookUp(const at::Tensor& tensor, RowAxis axis) {
    const at::Tensor& index = op_.tensors()[1];
    if (operands_[1].reach == kChance) Blame(kCoupled, "takes them at random");
    if (operands_[1].reach != kNothing || !IsExact(tensor, axis) ||
        scene_.rows == 1 || index.sizes() != at::IntArrayRef{scene_.rows} ||
        !IsInteger(index) || IsSubclass(index))
      return;
    note_.is_shuffled = !index.equal(at::arange(scene_.rows, index.options()));
  }

  // Rows that were taken out one by one, and may be put together again.
  void FollowParts() {
    std::vector<int64_t> firsts;
    bool trains = false;
    for (size_t index = 0; index < operands_.size(); ++index) {
      const std::optional<int64_t> first = operands_[index].first_row;
      if (!first || IsOnlyAShape(op_, op_.tensors()[index])) continue;
      firsts.push_back(*first);
      trains |= op_.tensors()[index].requires_grad();
    }
    if (firsts.empty() || kind_ == OperatorKind::kPad) return;
    const bool are_one =
        std::ranges::count(firsts, firsts[0]) == std::ssize(firsts);
    if (op_.Is({"cat", "stack"}) && (!are_one || scene_.rows == 1)) {
      const int64_t dim =
          c10::maybe_wrap_dim(op_["dim"].toInt(), result_.dim());
      const bool is_exact = result_.size(dim) == scene_.rows;
      if (is_exact || !are_one) {
        note_.axis = RowAxis{dim, is_exact};
        note_.is_shuffled = is_exact && !std::ranges::is_sorted(firsts);
        return;
      }
    }
    // Masks and positions are often taken from the first row, for all.
    if (!are_one || (note_.axis && trains && scene_.rows > 1)) {
      has_lost_rows_ = false;
      return Blame(kJoined, "takes one beside another");
    }
    if (!note_.axis) note_.first_row = firsts[0];
  }

  // That all activations or any pass a bound says that their extreme does.
  void FollowVerdict() {
    if (op_.Is({"ge", "gt", "le", "lt"}) && note_.is_learnt &&
        op_.tensors()[0].is_floating_point())
      note_.bound = NumberOf(op_["other"]).value_or(0);
    const RowNote& operand = operands_[0];
    if (!op_.Is({"all", "any"}) || !operand.bound || !operand.axis ||
        note_.axis)
      return;
    Blame(kJoined, "works across them");
    note_.threshold = operand.bound;
  }

  // A factor may scale a gradient and leave the values alone.
  void CheckNumbers() {
    if (!scene_.numbers || !result_.is_floating_point()) return;
    const bool scales = op_.Is({"div", "mul", "pow"});
    for (const double number : op_.Numbers()) {
      if (!scales && std::abs(number - std::round(number)) < 1e-9) continue;
      if (scene_.numbers->IsNew(SiteOf(op_, scene_), number, scene_.is_first))
        Blame(kJoined, scene_.numbers->reason.c_str());
    }
  }

  // A batch's rows have one shape, so another length is the longest row's.
  void CheckLengths(const RowNote& operand, const at::Tensor& tensor) {
    if (!tensor.is_floating_point() ||
        (!operand.axis.value().is_outer &&
         tensor.size(operand.axis.value().dim) != scene_.rows))
      return;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (dim == operand.axis.value().dim ||
          !FeelsLength(op_, operand, result_, dim))
        continue;
      const std::string site = SiteOf(op_, scene_);
      if (scene_.is_first) scene_.lengths[site].insert(tensor.size(dim));
      const auto known = scene_.lengths.find(site);
      if (known != scene_.lengths.end() &&
          !known->second.contains(tensor.size(dim))) {
        Blame(kCoupled,
              "takes in padding, and how much depends on the "
              "longest of them");
      }
    }
  }

  const OperatorCall& op_;
  const OperatorKind kind_;
  const absl::Span<const RowNote> operands_;
  const at::Tensor& result_;
  const int position_;
  RowScene& scene_;

  RowNote note_;
  // Of the operands so far.
  std::optional<int64_t> sure_dim_;
  std::pair<bool, bool> merit_;
  bool has_broadcast_ = false;
  bool has_lost_rows_ = false;
  bool has_shuffled_ = false;
  bool has_ordered_ = false;
};

}  // namespace

void RowNote::Raise(const RowNote& other) {
  if (other.reach <= reach) return;
  reach = other.reach;
  cause = other.cause;
}

bool KnownNumbers::IsNew(const std::string& site, double number,
                         bool is_first) {
  if (is_first) by_site[site].push_back(number);
  const auto known = by_site.find(site);
  return !is_first && known != by_site.end() &&
         std::ranges::all_of(known->second, [&](double each) {
           return std::abs(each - number) > tolerance * std::abs(number);
         });
}

std::string SiteOf(const OperatorCall& op, const RowScene& scene) {
  const std::string place = scene.locate ? scene.locate() : "";
  return absl::StrCat(std::string(op.name()), place.empty() ? "" : " in ",
                      place);
}

absl::Status RefuseRows(const std::string& why) {
  return absl::FailedPreconditionError(absl::StrCat(
      "the batch's rows may act on each other, and a microbatch has only "
      "some: ",
      why,
      ". Make the layer work on each row alone, and see that no table was "
      "split with the batch. If that is so, or if the layer may see one "
      "microbatch at a time, turn `check_rows` off"));
}

bool IsOnlyAShape(const OperatorCall& op, const at::Tensor& operand) {
  const c10::IValue out = op["out"];
  return op.name().ends_with("_like") || op.name().starts_with("new_") ||
         // It gives the words that it meets what it would at any time.
         op.Is({"embedding_renorm"}) ||
         (out.isTensor() && out.toTensor().is_same(operand) &&
          std::ranges::count_if(op.tensors(),
                                [&](const at::Tensor& each) {
                                  return each.is_same(operand);
                                }) == 1) ||
         (op.Is({"copy", "fill", "zero"}) && operand.is_same(op.tensors()[0]));
}

RowNote DeriveNote(const OperatorCall& op, absl::Span<const RowNote> operands,
                   const at::Tensor& result, int position, RowScene& scene) {
  return NoteDerivation(op, operands, result, position, scene).Derive();
}

RowNote NoteOfVerdict(const OperatorCall& op,
                      absl::Span<const RowNote> operands,
                      const RowScene& scene) {
  if (std::ranges::none_of(operands, [](const RowNote& each) {
        return each.is_learnt && each.axis;
      }))
    return {};
  return {.reach = RowReach::kJoined,
          .cause = std::make_shared<const RowCause>(
              RowCause{RowCause::Kind::kExtreme,
                       absl::StrCat(SiteOf(op, scene), " works across them")}),
          .threshold = NumberOf(op["atol"])};
}

}  // namespace pipeloom::internal
