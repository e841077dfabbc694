#include "executor/src/loss/op_watch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// A graph would show it. A weight is no row, and a tensor of more dimensions
// may well be a stack of queries, keys and values.
bool TakesSomeRows(const OperatorCall& op, const at::Tensor& result,
                   double rows) {
  if (!op.Is({"chunk", "narrow", "select", "slice", "split", "split_with_sizes",
              "tensor_split", "unbind"}))
    return false;
  const at::Tensor& whole = op.tensors()[0];
  return whole.is_floating_point() && !whole.requires_grad() &&
         whole.dim() > 0 && whole.dim() <= 2 &&
         static_cast<double>(whole.size(0)) == rows && op.TakesDimension(0) &&
         result.numel() < whole.numel();
}

bool MayMakePairs(const OperatorCall& op) {
  const Tensors& operands = op.tensors();
  return op.Is({"unsqueeze"}) ||
         (op.handle().hasTag(at::Tag::pointwise) && operands.size() == 2 &&
          operands[0].dim() != operands[1].dim() &&
          std::min(operands[0].dim(), operands[1].dim()) > 0);
}

void Unite(const Tensors& more, Tensors& all) {
  for (const at::Tensor& each : more) {
    if (std::ranges::count(all, each.unsafeGetTensorImpl(),
                           &at::Tensor::unsafeGetTensorImpl) == 0)
      all.push_back(each);
  }
}

}  // namespace

OpWatch::OpWatch(bool constant_factors, double rows,
                 absl::Span<const WeakTensor> state, Tensors shared)
    : constant_factors_(constant_factors),
      rows_(rows),
      shared_(std::move(shared)),
      tap_(std::in_place, *this) {
  for (const WeakTensor& each : state) notes_.Set(each, {.is_statistic = true});
}

bool OpWatch::LooksInto(const Op& op) { return !op.IsAten(); }

void OpWatch::See(const Op& op, const std::vector<c10::IValue>& outputs) {
  for (const at::Tensor& tensor : op.tensors()) {
    if (in_loss_ && tensor.dim() == 0)
      numbers_taken_.emplace_back(tensor.getIntrusivePtr());
  }
  // tolist() and numpy() call the second.
  if (op.Is({"item", "resolve_neg"})) RecordRead(op, outputs);
  // Python's max(count, 1) only compares it.
  const Note* tested = op.Is({"is_nonzero"}) ? Find(op.tensors()[0]) : nullptr;
  if (tested != nullptr && tested->is_statistic) ReadCount(0);
  if (tested != nullptr && tested->threshold) {
    const auto& [count, bound] = *tested->threshold;
    const auto share = count.item<double>() / bound;
    if (share < 1) share_of_floor_ = std::max(share_of_floor_, share);
  }
  if (outputs.empty()) return;
  for (const at::Tensor& result : op.Results(outputs)) {
    has_rounded_ |= IsShort(result.scalar_type());
    if (!op.Passes(result)) Record(op, result);
  }
  if (masks_) masks_->See(op, outputs);
}

void OpWatch::ShowTerms(const Op& op, const at::Tensor& result, Note& note) {
  if (!terms_ || op.tensors().empty()) return;
  note.is_of_weights = std::ranges::all_of(op.tensors(), [&](const auto& each) {
    const Note* known = Find(each);
    return known != nullptr
               ? known->is_of_weights
               : IsNumber(each) || (each.requires_grad() && each.is_leaf());
  });
  const auto is_reduced = [&](const at::Tensor& tensor) {
    const Note* known = Find(tensor);
    return known != nullptr && !known->is_of_weights &&
           (known->is_statistic || known->origin || known->shape);
  };
  const bool reduces =
      op.Joins(0) || (op.Is({"div", "true_divide"}) && IsSum(op.tensors()[0]));
  terms_->See(
      op, result,
      {note.shape, note.division, reduces && !note.is_of_weights, is_reduced});
}

void OpWatch::RecordRead(const Op& op,
                         const std::vector<c10::IValue>& outputs) {
  const at::Tensor& read = op.tensors()[0];
  const Note* note = Find(read);
  const bool is_statistic = note != nullptr && note->is_statistic;
  if (read.grad_fn() || is_statistic || !op.Is({"item"}))
    last_read_ = op.node();
  if (outputs.empty()) return;
  const std::optional<double> number = NumberOf(outputs[0]);
  if (!number || !op.Is({"item"})) return;
  if (note != nullptr && note->shape) items_.emplace_back(read, *number);
  if (!is_statistic) return;
  reads_.push_back(*number);
  ReadCount(*number, note->division.is_floored);
}

Tensors OpWatch::StatisticsIn(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  return note != nullptr ? note->spread : Tensors();
}

void OpWatch::FollowStatistic(const Op& op, const at::Tensor& result,
                              Note& note) const {
  for (const at::Tensor& tensor : op.tensors()) {
    const Note* known = Find(tensor);
    if (known == nullptr || op.name().ends_with("_like")) continue;
    Unite(known->spread, note.spread);
    Unite(known->statistics,
          result.numel() > tensor.numel() ? note.spread : note.statistics);
  }
  if (op.Joins(0) && !result.requires_grad() && !IsSubclass(result) &&
      result.numel() < op.tensors()[0].numel())
    note.statistics = {result};
}

bool OpWatch::HasUnprovenFactor(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  return note != nullptr && note->has_unproven_factor;
}

Twists OpWatch::TwistsIn(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  return note != nullptr ? note->twists : Twists();
}

bool OpWatch::IsOfHost(const Op& op) const {
  return op.Is({"lift_fresh"}) || !op["fill_value"].isNone() ||
         std::ranges::all_of(op.tensors(), [&](const at::Tensor& each) {
           const Note* note = Find(each);
           return note != nullptr ? note->is_of_host
                                  : each.numel() == 1 && !each.requires_grad();
         });
}

bool OpWatch::TakesUnprovenFactor(const Op& op,
                                  const at::Tensor& result) const {
  if (result.numel() != 1) return false;
  const auto is_vouched_for = [&] {
    return vouch_ != nullptr ? (*vouch_)() : constant_factors_;
  };
  const auto is_unproven = [&](std::optional<double> number) {
    return number && Factors{.rows = rows_}.IsUnsure(*number) &&
           !is_vouched_for();
  };
  // Reading it from a device waits no more than its copy to there has.
  if (op.Is({"lift_fresh"})) {
    return !result.is_meta() && !result.is_complex() && !IsSubclass(result) &&
           !is_vouched_for() && is_unproven(ValueOf(result));
  }
  if (const auto number = NumberOf(op["fill_value"]))
    return is_unproven(number);
  const bool divides = op.Is({"div", "true_divide"});
  const bool scales = divides || op.Is({"mul"});
  const std::optional<double> number = NumberOf(op["other"]);
  if (scales && number == 0) return false;
  // The study holds a sum's divisor against the counts.
  if (divides && IsSum(op.tensors()[0]) &&
      (!number || factors().IsCount(*number)))
    return HasUnprovenFactor(op.tensors()[0]);
  // A bound or an epsilon is no factor.
  return std::ranges::any_of(
             op.tensors(),
             [&](const at::Tensor& each) {
               return HasUnprovenFactor(each) &&
                      (scales || !Find(each)->is_of_host || IsOfHost(op));
             }) ||
         (scales && is_unproven(number));
}

void OpWatch::ReadCount(double count, at::Tensor is_floored) {
  read_divisions_.emplace_back(count == 0 ? 1 : count,
                               Division{.is_floored = std::move(is_floored),
                                        .may_be_floored = count == 0,
                                        .by_statistic = count != 0});
}

bool OpWatch::IsSum(const at::Tensor& tensor) const {
  const Note* note = Find(tensor);
  return note != nullptr && note->shape &&
         note->shape->kind == LossShape::Kind::kSum;
}

Recipe OpWatch::Follow(const Op& op, const at::Tensor& result) const {
  // A cast may be no operator at all in a trial, which has other types.
  if (op.Is({"to", "type_as"})) {
    const Note* cast = Find(op.tensors()[0]);
    if (cast == nullptr || !cast->is_raw) return RecipeOf(op.tensors()[0]);
  }
  Recipe recipe = {
      .digest = absl::HashOf(op.name()),
      .outline = absl::HashOf(op.name()),
      // One row shows no pairs.
      .is_plain = op.IsPlain(result) && !(rows_ == 1 && MayMakePairs(op)),
      .is_random = op.IsRandom()};
  for (const at::Tensor& tensor : op.tensors()) {
    const Note* known = Find(tensor);
    const Recipe earlier = known != nullptr ? known->recipe : Recipe();
    recipe.digest = absl::HashOf(recipe.digest, earlier.digest);
    recipe.outline = absl::HashOf(recipe.outline, earlier.outline);
    recipe.is_plain &= earlier.is_plain;
    recipe.is_random |= earlier.is_random;
    const bool is_hosts = op.Is({"lift_fresh"}) ||
                          (op.Is({"to"}) && known != nullptr && known->is_raw);
    if (is_hosts && tensor.is_cpu() && !IsSubclass(tensor) &&
        tensor.is_non_overlapping_and_dense()) {
      recipe.digest = absl::HashOf(
          recipe.digest,
          std::string_view(static_cast<const char*>(tensor.const_data_ptr()),
                           tensor.nbytes()));
    }
  }
  const bool scales = op.Is({"div", "mul", "true_divide"});
  const bool of_sum = scales && IsSum(op.tensors()[0]);
  // A divisor that was not counted here may equal the count by chance.
  if (of_sum && op.tensors().size() > 1) {
    const Note* divisor = Find(op.tensors()[1]);
    recipe.is_plain &= divisor != nullptr && divisor->is_statistic;
  }
  for (const double number : op.Numbers()) {
    recipe.is_plain &= !scales;
    recipe.outline = absl::HashOf(recipe.outline, number == 0);
    // The study holds a sum's divisor against the counts.
    if (!of_sum || (op.Is({"mul"}) && !IsReciprocal(number)))
      recipe.digest = absl::HashOf(recipe.digest, number);
  }
  return recipe;
}

bool OpWatch::TakesNumber(const at::Tensor& loss,
                          const Tensors& outputs) const {
  return std::ranges::any_of(outputs, [&](const at::Tensor& output) {
    return output.defined() && output.dim() == 0 &&
           (output.is_same(loss) ||
            std::ranges::count(numbers_taken_, output.unsafeGetTensorImpl(),
                               &WeakTensor::_unsafe_get_target) > 0);
  });
}

std::vector<WeakTensor> OpWatch::State() const {
  return notes_.Where(
      [](const Note& note) { return note.is_statistic || note.is_state; });
}

Recipe OpWatch::RecipeOf(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  return note != nullptr ? note->recipe : Recipe();
}

Division OpWatch::DivisionOf(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  return note != nullptr ? note->division : Division();
}

Division OpWatch::Divide(const Op& op, const at::Tensor& result) const {
  Division division;
  // Any more in a stage belong to a layer, such as a quantised one.
  if (!in_loss_ && result.numel() != 1) return division;
  const bool divides = op.Is({"div", "true_divide"});
  const bool of_sum = divides && IsSum(op.tensors()[0]);
  const bool of_loss = of_sum || (divides && op.tensors()[0].requires_grad());
  for (const at::Tensor& tensor : op.tensors()) {
    const Note* known = Find(tensor);
    if (known == nullptr || op.name().ends_with("_like")) continue;
    division.Merge(known->division);
    if (!known->is_statistic || tensor.numel() != 1) continue;
    division.by_statistic |= of_loss && !tensor.is_same(op.tensors()[0]);
    if (result.numel() == 1 && !result.requires_grad()) {
      division.Merge({.is_floored = IsFloored(op, tensor, result),
                      .addend = AddendOf(op)});
    }
    if (of_sum && !tensor.is_same(op.tensors()[0]))
      division.Merge({IsSmoothed(tensor, known->division.addend)});
  }
  for (const auto& [number, read] : read_divisions_) {
    if ((read.may_be_floored ? of_sum : of_loss) &&
        NumberOf(op["other"]) == number)
      division.Merge(read);
  }
  if (of_sum && division.has_any() && !IsSubclass(result)) {
    division.Merge({.has_dividend =
                        result.detach().nan_to_num(0, 1, 1).ne(0).reshape({})});
  }
  return division;
}

// Gives `note` what the operands have, and sees whether `result` suffers by it.
void OpWatch::Inherit(const Op& op, const at::Tensor& result, Note& note) {
  const auto suspect = [&](std::optional<uint64_t> node) {
    if (result.requires_grad())
      last_statistic_ = std::max(last_statistic_, node);
  };
  const auto holds_rows = [&](const at::Tensor& tensor) {
    return tensor.numel() > 1 || (rows_ == 1 && tensor.dim() > 0);
  };
  const bool has_rows =
      std::ranges::any_of(op.tensors(), [&](const auto& each) {
        return each.requires_grad() && holds_rows(each);
      });
  note.is_positions = !op.tensors().empty() || op.Is({"arange", "eye"});
  if (last_read_ && op.TakesNumber()) note.echo = last_read_;
  for (const at::Tensor& tensor : op.tensors()) {
    const Note* known = Find(tensor);
    note.is_positions &=
        IsNumber(tensor) || (known != nullptr && known->is_positions);
    if (known == nullptr || op.name().ends_with("_like")) continue;
    note.is_statistic |= known->is_statistic;
    note.is_selected |= known->is_selected;
    note.is_of_some_rows |= known->is_of_some_rows;
    note.origin = std::max(note.origin, known->origin);
    note.echo = std::max(note.echo, known->echo);
    note.ranking = std::max(note.ranking, known->ranking);
    if (op.Is({"ge", "gt", "le", "lt"}) && tensor.numel() == 1 &&
        result.numel() > 1) {
      note.ranking = std::max(note.ranking,
                              known->is_statistic ? op.node() : known->origin);
    }
    // It has lost its graph on the way, or goes back to the rows.
    const bool lists_terms = op.Is({"stack"}) && tensor.dim() == 0;
    if (!tensor.requires_grad() ||
        (!lists_terms && (result.numel() > 1 ||
                          (holds_rows(result) && op.tensors().size() > 1))))
      suspect(known->origin);
  }
  // The whole batch may reach a cap that no pair of microbatches does.
  if (op.HasIdleCap() &&
      (op.Is({"topk"}) || note.origin || note.is_statistic || note.is_selected))
    note.ranking = op.node();
  // A share of the sorted rows may be all of a few, and not of the whole batch.
  if (op.Is({"argsort", "sort"}) && !result.is_floating_point() &&
      op.tensors()[0].is_floating_point() && result.dim() == 1 &&
      static_cast<double>(result.size(0)) == rows_ && in_loss_)
    note.ranking = op.node();
  if (result.requires_grad())
    last_ranking_ = std::max(last_ranking_, std::exchange(note.ranking, {}));
  if (has_rows) last_echo_ = std::max(last_echo_, note.echo);
  // One that divides a reduced loss is held against the counts instead.
  if (note.is_statistic && (has_rows || op.Is({"mul"}))) suspect(op.node());
  if (op.PairsRows(result)) {
    suspect(op.node());
    note.is_statistic = true;
  }
  const c10::IValue target = op["target"];
  const Note* labels = target.isTensor() ? Find(target.toTensor()) : nullptr;
  // A constant beside a sum would count once for each microbatch.
  if ((labels != nullptr && labels->is_positions) ||
      (op.Is({"add", "rsub", "sub"}) && IsSum(op.tensors()[0]) &&
       NumberOf(op["other"]).value_or(0) != 0))
    suspect(op.node());
}

void OpWatch::Record(const Op& op, const at::Tensor& result) {
  // A compiler's stand-ins have no sizes to ask for.
  const auto is_symbolic = [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
           tensor.is_nested();
  };
  if (is_symbolic(result) || std::ranges::any_of(op.tensors(), is_symbolic))
    return;
  Note note = {.is_selected = op.Is({"index", "masked_select", "nonzero"})};
  note.is_raw = op.Is({"empty"});
  const Note* before = Find(result);
  note.is_state = !result.requires_grad() && !op.tensors().empty() &&
                  result.is_same(op.tensors()[0]) && !op.Is({"lift_fresh"}) &&
                  (before == nullptr || before->is_state);
  note.has_unproven_factor = TakesUnprovenFactor(op, result);
  note.is_of_host = result.numel() == 1 && IsOfHost(op);
  Inherit(op, result, note);
  if (op.Is({"ge", "gt", "le", "lt"}) && IsSum(op.tensors()[0]) &&
      !op.tensors()[0].requires_grad() && NumberOf(op["other"]) > 1)
    note.threshold.emplace(op.tensors()[0], NumberOf(op["other"]).value_or(1));
  note.is_of_some_rows |= TakesSomeRows(op, result, rows_);
  // What comes before a layer is for the stage's own checks, as in training.
  if (!in_loss_ && op.Is({"linear"}) && op.tensors()[1].requires_grad() &&
      op.tensors()[1].is_leaf())
    note.is_statistic = note.is_of_some_rows = false;
  note.division = Divide(op, result);
  if (PicksByData(op) && result.dim() > 0)
    ReadCount(static_cast<double>(result.size(0)));
  const bool joins_rows = op.Joins(0);
  const bool has_origin = note.origin.has_value();
  if (joins_rows && result.requires_grad()) note.origin = op.node();
  if (result.numel() == 1) {
    NumberOperands operands = OperandsOf(op);
    if (result.is_floating_point()) note.twists = TwistsOf(op, operands);
    for (const at::Tensor& each : op.tensors())
      note.twists.Merge(TwistsIn(each));
    if (!joins_rows) {
      note.shape = ShapeOfArithmetic(op, std::move(operands), factors());
    } else if (!note.is_statistic && !note.is_of_some_rows) {
      note.shape = Reduce(op);
    }
    if (note.shape && joins_rows && !note.shape->means.empty())
      note.shape->means[0].over_selection = note.is_selected;
    if (note.shape && joins_rows && has_origin)
      note.shape->doubt = Doubt::kGrave;
  }
  ShowTerms(op, result, note);
  if (in_loss_) {
    note.recipe = Follow(op, result);
    FollowStatistic(op, result, note);
  }
  note.is_statistic =
      !result.requires_grad() && (note.is_statistic || joins_rows);
  if (result.requires_grad()) note.echo.reset();
  if (in_loss_ || note.is_statistic || note.is_selected ||
      note.is_of_some_rows || note.is_positions || note.origin || note.echo ||
      note.shape || note.twists.any() || note.is_state || note.is_of_weights ||
      note.has_unproven_factor || note.division.has_any() || before != nullptr)
    notes_.Set(result, std::move(note));
}

std::optional<LossShape> OpWatch::Reduce(const Op& op) const {
  if (const c10::IValue target = op["target"]; target.isTensor()) {
    const Note* note = Find(target.toTensor());
    if (note != nullptr && note->is_positions) return std::nullopt;
  }
  return ShapeOfReduction(op);
}

NumberOperands OpWatch::OperandsOf(const Op& op) const {
  const Tensors& tensors = op.tensors();
  NumberOperands operands;
  if (const Note* note = !tensors.empty() ? Find(tensors[0]) : nullptr)
    operands.first = note->shape;
  if (const Note* note = tensors.size() > 1 ? Find(tensors[1]) : nullptr) {
    operands.second = note->shape;
    operands.is_second_floored = note->division.is_floored.defined();
  }
  return operands;
}

std::optional<LossShape> OpWatch::ShapeOf(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  if (note == nullptr || !note->shape) return std::nullopt;
  return WithCounts(*note->shape);
}

}  // namespace pipeloom::internal
