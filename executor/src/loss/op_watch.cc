#include "executor/src/loss/op_watch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>
#include <vector>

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
  // A loop over a mask's rows may have only one.
  if (whole.scalar_type() == at::kBool && result.dim() < whole.dim())
    return static_cast<double>(whole.size(0)) == rows && op.TakesDimension(0);
  return whole.is_floating_point() && !whole.requires_grad() &&
         whole.dim() > 0 && whole.dim() <= 2 &&
         static_cast<double>(whole.size(0)) == rows && op.TakesDimension(0) &&
         result.numel() < whole.numel();
}

}  // namespace

OpWatch::OpWatch(bool constant_factors, double rows,
                 absl::Span<const WeakTensor> state, Tensors shared)
    : rows_(rows),
      factors_(notes_, constant_factors, rows, std::move(shared)),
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
  if (outputs.empty()) return;
  if (op.Is({"is_nonzero"}) && notes_[op.tensors()[0]].is_statistic)
    divisions_.CompareCount(notes_[op.tensors()[0]].statistics);
  may_have_guard_ |= op.Is({"is_nonzero"}) || PicksByData(op);
  branches_.SeeQuestion(op, outputs[0]);
  for (const at::Tensor& result : op.Results(outputs)) {
    has_rounded_ |= IsShort(result.scalar_type());
    if (!op.Passes(result)) Record(op, result);
  }
  if (masks_) masks_->See(op, outputs);
}

bool OpWatch::IsOfWeights(const at::Tensor& tensor) const {
  const Note* known = Find(tensor);
  return known != nullptr
             ? known->is_of_weights
             : IsNumber(tensor) || (tensor.requires_grad() && tensor.is_leaf());
}

void OpWatch::ShowTerms(const Op& op, const at::Tensor& result,
                        const Note& note) {
  if (!terms_ || op.tensors().empty()) return;
  const auto is_reduced = [&](const at::Tensor& tensor) {
    const Note* known = Find(tensor);
    return known != nullptr && !known->is_of_weights &&
           (known->is_statistic || known->origin || known->shape);
  };
  const bool reduces = op.Joins(0) || (op.Is({"div", "true_divide"}) &&
                                       notes_.IsSum(op.tensors()[0]));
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
  may_have_guard_ |= note == nullptr || !note->shape || notes_.IsSum(read);
  if (outputs.empty()) return;
  const std::optional<double> number = NumberOf(outputs[0]);
  if (!number || !op.Is({"item"})) return;
  if (note != nullptr && (note->shape || is_statistic || note->origin)) {
    uint64_t key =
        note->recipe.digest != 0 ? note->recipe.digest : branches_.PathOf(read);
    while (std::ranges::count(items_, key, &Item::key) > 0) ++key;
    items_.push_back({read, *number, key, note->recipe.digest == 0});
  }
  if (!is_statistic) return;
  factors_.AddRead(*number);
  divisions_.ReadCount(*number, note->division.is_floored);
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
  if (op.Is({"nanmean"}) && op.Joins(0) && !IsSubclass(result))
    note.spread.push_back(op.tensors()[0].isnan().to(at::kFloat).mean());
}

at::Tensor OpWatch::CountBelow(const Op& op, const at::Tensor& result) const {
  const Tensors& operands = op.tensors();
  if (result.dim() == 0) return {};
  const auto takes_statistic = [&](const at::Tensor& each) {
    return notes_[each].is_statistic || notes_[each].origin;
  };
  if (std::ranges::count_if(operands, takes_statistic) != 1) return {};
  const at::Tensor& taken = *std::ranges::find_if(operands, takes_statistic);
  const Note& note = notes_[taken];
  if (op.Is({"div", "true_divide"}) && taken.dim() == 0 &&
      !taken.requires_grad() && !IsSubclass(taken) &&
      !taken.is_same(operands[0]) &&
      (note.shape || note.division.is_floored.defined()))
    return taken;
  return op.Is({"abs", "detach", "flatten", "mul", "nan_to_num", "neg",
                "reshape", "to", "view"})
             ? note.count_below
             : at::Tensor();
}

void OpWatch::FollowTable(const Op& op, Note& note) {
  for (const at::Tensor& tensor : op.tensors())
    Unite(notes_[tensor].tables, note.tables);
  if (op.tensors().size() < 2) return;
  const at::Tensor& table = op.tensors()[0];
  if (!table.is_floating_point() || table.requires_grad() || table.dim() == 0 ||
      static_cast<double>(table.size(0)) <= rows_)
    return;
  const bool is_older = Find(table) == nullptr;
  if (op.Is({"embedding", "index", "index_select"}) &&
      (is_older || notes_[table].is_state))
    Unite({table}, note.tables);
  if (is_older && op.handle().schema().is_mutable() &&
      op.Is({"index_add", "index_copy", "index_put"}))
    Unite({table}, written_tables_);
}

bool OpWatch::KeepsTable(const at::Tensor& loss) const {
  return std::ranges::any_of(notes_[loss].tables, [&](const at::Tensor& table) {
    return std::ranges::any_of(written_tables_, [&](const at::Tensor& each) {
      return Aliases(each, table);
    });
  });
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
      (op.Is({"add", "rsub", "sub"}) && notes_.IsSum(op.tensors()[0]) &&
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
  note.has_unproven_factor = factors_.TakesUnproven(op, result);
  note.is_of_host = result.numel() == 1 && factors_.IsOfHost(op);
  Inherit(op, result, note);
  note.is_of_some_rows |= TakesSomeRows(op, result, rows_);
  // What comes before a layer is for the stage's own checks, as in training.
  if (!in_loss_ && op.Is({"linear"}) && op.tensors()[1].requires_grad() &&
      op.tensors()[1].is_leaf())
    note.is_statistic = note.is_of_some_rows = false;
  // Any more in a stage belong to a layer, such as a quantised one.
  if (in_loss_ || result.numel() == 1)
    note.division = divisions_.Follow(op, result);
  if (op.Is({"div", "true_divide"}) && op.tensors().back().dim() == 0 &&
      !op.tensors().back().is_same(op.tensors()[0]) &&
      notes_[op.tensors().back()].is_statistic)
    ++num_divisions_;
  branches_.Follow(op, result, in_loss_);
  if (PicksByData(op) && result.dim() > 0)
    divisions_.ReadCount(static_cast<double>(result.size(0)));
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
    } else if (const at::Tensor& count = notes_[op.tensors()[0]].count_below;
               count.defined() && !note.is_of_some_rows &&
               op.Is({"mean", "sum"})) {
      note.shape = DividedBy(Reduce(op).value(), count);
      note.division.Merge(notes_[count].division);
    } else if (!note.is_statistic && !note.is_of_some_rows) {
      note.shape = Reduce(op);
    }
    if (note.shape && joins_rows && !note.shape->means.empty())
      note.shape->means[0].over_selection = note.is_selected;
    if (note.shape && joins_rows && has_origin)
      note.shape->doubt = Doubt::kGrave;
  }
  const auto of_weights = std::ranges::count_if(
      op.tensors(), [&](const at::Tensor& each) { return IsOfWeights(each); });
  note.is_of_weights = of_weights > 0 && of_weights == std::ssize(op.tensors());
  // A penalty beside a sum would count once for each microbatch.
  if (op.Is({"add", "sub"}) && op.tensors().size() == 2 && of_weights == 1 &&
      notes_.IsSum(op.tensors()[0]) && notes_.IsSum(op.tensors()[1]) &&
      !in_loss_)
    note.shape.reset();
  note.count_below = CountBelow(op, result);
  ShowTerms(op, result, note);
  if (in_loss_) {
    note.recipe = FollowRecipe(op, result, notes_, rows_);
    FollowStatistic(op, result, note);
    FollowTable(op, note);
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
    operands.is_second_without_graph = note->is_statistic;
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
