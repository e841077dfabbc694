#include "executor/src/loss/op_watch.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/function_schema.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

thread_local OpWatch* current_watch = nullptr;

}  // namespace

// A call of an operator that no other has made.
struct OpWatch::Op : at::ObserverContext {
  Op(c10::FunctionSchema signature, c10::ArrayRef<const c10::IValue> given)
      : schema(std::move(signature)), arguments(given.begin(), given.end()) {
    for (const c10::IValue& argument : arguments) {
      if (argument.isTensor()) tensors.push_back(argument.toTensor());
      if (!argument.isList()) continue;
      for (const c10::IValue& each : argument.toListRef()) {
        if (each.isTensor()) tensors.push_back(each.toTensor());
      }
    }
    std::erase_if(tensors, [](const at::Tensor& t) { return !t.defined(); });
  }

  // In place or not.
  bool Is(std::initializer_list<std::string_view> names) const {
    std::string_view name = schema.name();
    if (!name.starts_with("aten::")) return false;
    name.remove_prefix(6);
    if (name.ends_with('_')) name.remove_suffix(1);
    return std::ranges::count(names, name) > 0;
  }

  c10::IValue operator[](const char* name) const {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index && *index < arguments.size() ? arguments[*index]
                                              : c10::IValue();
  }

  bool JoinsRows() const {
    if (const c10::IValue how = (*this)["reduction"]; how.isInt())
      return how.toInt() != at::Reduction::None;
    if (tensors.empty() || tensors[0].dim() == 0 ||
        (*this)["other"].isTensor() ||
        !Is({"amax",      "amin",    "bincount", "count_nonzero",
             "cumsum",    "flip",    "kthvalue", "linalg_vector_norm",
             "logsumexp", "max",     "mean",     "median",
             "min",       "nanmean", "nansum",   "norm",
             "quantile",  "roll",    "softmax",  "sort",
             "argsort",   "std",     "std_mean", "sum",
             "topk",      "var",     "var_mean"}))
      return false;
    const c10::IValue given =
        Is({"flip", "roll"}) ? (*this)["dims"] : (*this)["dim"];
    std::vector<int64_t> dims;
    if (given.isInt()) dims = {given.toInt()};
    if (given.isIntList()) dims = given.toIntVector();
    return dims.empty() || std::ranges::any_of(dims, [&](int64_t dim) {
             return dim % tensors[0].dim() == 0;
           });
  }

  // Other than those that defaults are made of.
  bool TakesNumber() const {
    return std::ranges::any_of(tensors, IsNumber) ||
           std::ranges::any_of(arguments, [](const c10::IValue& each) {
             return each.isDouble() && each.toDouble() != 0 &&
                    each.toDouble() != 1;
           });
  }

  const c10::FunctionSchema schema;
  const std::vector<c10::IValue> arguments;
  Tensors tensors;
  const uint64_t node = at::sequence_number::peek();
};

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
  std::optional<c10::FunctionSchema> schema;
  if (current_watch->depth_++ == 0) schema = call.operator_schema();
  if (!schema) return std::make_unique<Inner>();
  return std::make_unique<Op>(*std::move(schema), call.inputs());
}

void OpWatch::Leave(const at::RecordFunction& call,
                    at::ObserverContext* context) {
  if (context == nullptr || current_watch == nullptr) return;
  --current_watch->depth_;
  const auto* op = dynamic_cast<const Op*>(context);
  if (op == nullptr) return;
  if (op->Is({"item"})) current_watch->RecordNumber(*op);
  for (const c10::IValue& output : call.outputs()) {
    if (output.isTensor() && output.toTensor().defined())
      current_watch->Record(*op, output.toTensor());
  }
}

void OpWatch::RecordNumber(const Op& op) {
  const Note* note = Find(op.tensors[0]);
  if (op.tensors[0].grad_fn() || (note != nullptr && note->is_statistic))
    last_number_ = op.node;
}

const OpWatch::Note* OpWatch::Find(const at::Tensor& tensor) const {
  const auto found = notes_.find(tensor.unsafeGetTensorImpl());
  return found == notes_.end() ? nullptr : &found->second;
}

void OpWatch::Record(const Op& op, const at::Tensor& result) {
  // A compiler's stand-ins have no sizes to ask for.
  const auto is_symbolic = [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
           tensor.is_nested();
  };
  if (is_symbolic(result) || std::ranges::any_of(op.tensors, is_symbolic))
    return;
  Note note = {decltype(Note::tensor)(result.getIntrusivePtr()), false,
               op.Is({"index", "masked_select"})};
  bool has_rows_with_graph = false;
  note.is_positions = !op.tensors.empty() || op.Is({"arange", "eye"});
  for (const at::Tensor& tensor : op.tensors) {
    const Note* known = Find(tensor);
    note.is_positions &=
        IsNumber(tensor) || (known != nullptr && known->is_positions);
    has_rows_with_graph |= tensor.requires_grad() && tensor.numel() > 1;
    if (known != nullptr) {
      note.is_statistic |= known->is_statistic;
      note.is_selected |= known->is_selected;
    }
  }
  if (note.is_statistic && has_rows_with_graph) last_statistic_ = op.node;
  if (has_rows_with_graph && op.TakesNumber())
    last_statistic_ = std::max(last_statistic_, last_number_);
  if (result.numel() == 1 && result.is_floating_point()) {
    note.shape = !op.JoinsRows()     ? Combine(op)
                 : note.is_statistic ? std::nullopt
                                     : Reduce(op);
    if (note.shape && op.JoinsRows() && !note.shape->means.empty())
      note.shape->means[0].over_selection = note.is_selected;
  }
  // The graph shows those that have one.
  note.is_statistic =
      !result.requires_grad() && (note.is_statistic || op.JoinsRows());
  if (note.is_statistic || note.is_selected || note.is_positions ||
      note.shape || Find(result) != nullptr)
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
  MeanTerm term = {.count = static_cast<double>(op.tensors[0].numel())};
  const c10::IValue ignored = op["ignore_index"];
  if (!ignored.isNone() && !op.tensors[1].is_floating_point()) {
    if (!ignored.isInt() || IsSubclass(op.tensors[1])) return std::nullopt;
    term = {
        .over_labels = true,
        .ignore_index = ignored.toInt(),
        .class_weights = op.tensors.size() > 2 ? op.tensors[2] : at::Tensor(),
        .labels = op.tensors[1]};
  }
  return LossShape{.means = {std::move(term)}};
}

std::optional<LossShape> OpWatch::Combine(const Op& op) const {
  const auto shape_of = [&](size_t index) {
    const Note* note =
        index < op.tensors.size() ? Find(op.tensors[index]) : nullptr;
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
  std::optional<double> number;
  if (other.isInt() || other.isDouble()) number = other.toScalar().toDouble();
  if (other.isTensor() && IsNumber(other.toTensor())) {
    const at::RecordFunctionGuard unseen(false);
    number = other.toTensor().item<double>();
  }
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
