#include "executor/src/loss/op_watch.h"

#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

thread_local OpWatch* current_watch = nullptr;

}  // namespace

OpWatch::OpWatch()
    : handle_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(&Enter, &Leave)
                                         .needsInputs(true)
                                         .needsOutputs(true)
                                         .scopes({at::RecordScope::FUNCTION}))),
      outer_(std::exchange(current_watch, this)) {}

void OpWatch::Stop() {
  if (!handle_) return;
  at::removeCallback(*handle_);
  handle_.reset();
  current_watch = outer_;
}

// Every operator gets a context, so that Leave() knows it from any other call.
std::unique_ptr<at::ObserverContext> OpWatch::Enter(
    const at::RecordFunction& call) {
  struct Inner : at::ObserverContext {};
  if (current_watch == nullptr ||
      !std::string_view(call.name()).starts_with("aten::"))
    return nullptr;
  if (current_watch->depth_++ > 0) return std::make_unique<Inner>();
  const std::optional<c10::OperatorName> name = call.operator_name();
  std::optional<c10::OperatorHandle> handle =
      name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle) return std::make_unique<Inner>();
  return std::make_unique<Op>(*std::move(handle), call.inputs());
}

void OpWatch::Leave(const at::RecordFunction& call,
                    at::ObserverContext* context) {
  if (context == nullptr || current_watch == nullptr) return;
  --current_watch->depth_;
  const auto* op = dynamic_cast<const Op*>(context);
  if (op == nullptr) return;
  // tolist() and numpy() call the second.
  if (op->Is({"item", "resolve_neg"})) current_watch->RecordRead(*op);
  for (const c10::IValue& output : call.outputs()) {
    if (output.isTensor() && output.toTensor().defined() &&
        !op->Passes(output.toTensor()))
      current_watch->Record(*op, output.toTensor());
  }
}

void OpWatch::RecordRead(const Op& op) {
  const at::Tensor& read = op.tensors()[0];
  const Note* note = Find(read);
  if (read.grad_fn() || !op.Is({"item"}) ||
      (note != nullptr && note->is_statistic))
    last_read_ = op.node();
}

const OpWatch::Note* OpWatch::Find(const at::Tensor& tensor) const {
  const auto found = notes_.find(tensor.unsafeGetTensorImpl());
  return found == notes_.end() ? nullptr : &found->second;
}

Recipe OpWatch::Follow(const Op& op, const at::Tensor& result) const {
  Recipe recipe = {.digest = absl::HashOf(op.name()),
                   .outline = absl::HashOf(op.name()),
                   .is_plain = op.IsPlain(result),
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
  const Note* scaled = scales ? Find(op.tensors()[0]) : nullptr;
  const bool of_sum = scaled != nullptr && scaled->shape &&
                      scaled->shape->kind == LossShape::Kind::kSum;
  for (const double number : op.Numbers()) {
    // The study holds a sum's divisor against the counts.
    if (of_sum && (!op.Is({"mul"}) || IsReciprocal(number))) continue;
    recipe.digest = absl::HashOf(recipe.digest, number);
    recipe.outline = absl::HashOf(recipe.outline, number == 0);
    recipe.is_plain &= !scales;
  }
  return recipe;
}

Recipe OpWatch::RecipeOf(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  return note != nullptr ? note->recipe : Recipe();
}

void OpWatch::Record(const Op& op, const at::Tensor& result) {
  // A compiler's stand-ins have no sizes to ask for.
  const auto is_symbolic = [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
           tensor.is_nested();
  };
  if (is_symbolic(result) || std::ranges::any_of(op.tensors(), is_symbolic))
    return;
  Note note = {decltype(Note::tensor)(result.getIntrusivePtr()), false,
               op.Is({"index", "masked_select"})};
  bool has_rows_with_graph = false;
  note.is_positions = !op.tensors().empty() || op.Is({"arange", "eye"});
  note.is_raw = op.Is({"empty"});
  if (last_read_ && op.TakesNumber()) note.echo = last_read_;
  for (const at::Tensor& tensor : op.tensors()) {
    const Note* known = Find(tensor);
    note.is_positions &=
        IsNumber(tensor) || (known != nullptr && known->is_positions);
    has_rows_with_graph |= tensor.requires_grad() && tensor.numel() > 1;
    if (known != nullptr) {
      note.is_statistic |= known->is_statistic;
      note.is_selected |= known->is_selected;
      note.echo = std::max(note.echo, known->echo);
    }
  }
  // One that divides a reduced loss is held against the counts instead.
  if (note.is_statistic &&
      (has_rows_with_graph || (result.requires_grad() && op.Is({"mul"}))))
    last_statistic_ = op.node();
  if (has_rows_with_graph) last_echo_ = std::max(last_echo_, note.echo);
  const bool joins_rows = op.JoinsRows();
  if (result.numel() == 1 && result.is_floating_point()) {
    note.shape = !joins_rows         ? Combine(op)
                 : note.is_statistic ? std::nullopt
                                     : Reduce(op);
    if (note.shape && joins_rows && !note.shape->means.empty())
      note.shape->means[0].over_selection = note.is_selected;
  }
  if (in_loss_) note.recipe = Follow(op, result);
  // The graph shows those that have one.
  note.is_statistic =
      !result.requires_grad() && (note.is_statistic || joins_rows);
  if (result.requires_grad()) note.echo.reset();
  if (in_loss_ || note.is_statistic || note.is_selected || note.is_positions ||
      note.echo || note.shape || Find(result) != nullptr)
    notes_.insert_or_assign(result.unsafeGetTensorImpl(), std::move(note));
}

std::optional<LossShape> OpWatch::Reduce(const Op& op) const {
  if (const c10::IValue target = op["target"]; target.isTensor()) {
    const Note* note = Find(target.toTensor());
    if (note != nullptr && note->is_positions) return std::nullopt;
  }
  const c10::IValue how = op["reduction"];
  if (how.isInt() ? how.toInt() == at::Reduction::Sum
                  : op.Is({"sum", "nansum"}))
    return LossShape{.kind = LossShape::Kind::kSum};
  if (!how.isInt() && !op.Is({"mean"})) return std::nullopt;
  MeanTerm term = {.count = static_cast<double>(op.tensors()[0].numel())};
  const c10::IValue ignored = op["ignore_index"];
  if (!ignored.isNone() && !op.tensors()[1].is_floating_point()) {
    if (!ignored.isInt() || IsSubclass(op.tensors()[1])) return std::nullopt;
    term = {.over_labels = true,
            .ignore_index = ignored.toInt(),
            .class_weights =
                op.tensors().size() > 2 ? op.tensors()[2] : at::Tensor(),
            .labels = op.tensors()[1]};
  }
  return LossShape{.means = {std::move(term)}};
}

std::optional<LossShape> OpWatch::Combine(const Op& op) const {
  const auto shape_of = [&](size_t index) {
    const Note* note =
        index < op.tensors().size() ? Find(op.tensors()[index]) : nullptr;
    return note == nullptr ? std::nullopt : note->shape;
  };
  std::optional<LossShape> shape = shape_of(0);
  if (op.Is({"alias", "clone", "contiguous", "detach", "mean", "neg", "reshape",
             "squeeze", "sum", "to", "unsqueeze", "view"}))
    return shape;
  if (!shape) return std::nullopt;
  const bool sums = shape->kind == LossShape::Kind::kSum;
  if (op.Is({"add", "sub"})) {
    const std::optional<LossShape> other = shape_of(1);
    if (!other || other->kind != shape->kind) return std::nullopt;
    shape->means.insert(shape->means.end(), other->means.begin(),
                        other->means.end());
    shape->multipliers.insert(shape->multipliers.end(),
                              other->multipliers.begin(),
                              other->multipliers.end());
    return shape;
  }
  const c10::IValue other = op["other"];
  const std::optional<double> number = NumberOf(other);
  if (op.Is({"mul"}) && number && !(sums && IsReciprocal(*number))) {
    shape->multipliers.push_back(std::abs(*number));
    return shape;
  }
  if (!op.Is({"div", "true_divide"}) ||
      (!number && !(sums && other.isTensor())))
    return std::nullopt;
  if (!sums) return shape;
  if (!number && IsSubclass(other.toTensor())) return std::nullopt;
  MeanTerm term = {.count = std::abs(number.value_or(1)),
                   .factor = number ? at::Tensor() : other.toTensor(),
                   .first_divisor = std::abs(number.value_or(0))};
  if (!number) term.precision = PrecisionOf(term.factor.scalar_type());
  return LossShape{.means = {std::move(term)},
                   .multipliers = shape->multipliers};
}

std::optional<LossShape> OpWatch::ShapeOf(const at::Tensor& loss) const {
  const Note* note = Find(loss);
  if (note == nullptr || !note->shape) return std::nullopt;
  LossShape shape = *note->shape;
  for (MeanTerm& term : shape.means) {
    if (term.over_labels)
      term.factor = CountOfLabels(
          term.labels, term.labels.ne(term.ignore_index), term.class_weights);
    if (term.factor.defined()) term.factor = term.factor.reshape({});
  }
  return shape;
}

}  // namespace pipeloom::internal
