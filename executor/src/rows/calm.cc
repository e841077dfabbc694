#include "executor/src/rows/calm.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

constexpr int64_t kMostDrawn = 1 << 26;
// Among fewer elements, hardly any lies within a rounding error of a step.
constexpr int64_t kFewChoices = 1024;

double ToleranceFor(const OperatorCall& op, const at::Tensor& tensor) {
  if (!tensor.is_floating_point() || tensor.scalar_type() == at::kDouble)
    return 0;
  // A recurrent layer, which has `hx`, may cast inside and still give float32.
  if (tensor.element_size() < 4 ||
      (!tensor.is_meta() && !op["hx"].isNone() &&
       at::autocast::is_autocast_enabled(tensor.device().type())))
    return 0.1;
  // An accelerator may multiply float32 with ten bits.
  return tensor.is_cpu() ? 1e-3 : 2e-2;
}

bool Jumps(const OperatorCall& op, const at::Tensor& result) {
  if (op.tensors().empty() || !op.tensors()[0].is_floating_point() ||
      op.tensors()[0].numel() <= kFewChoices)
    return false;
  return op.Is({"ceil", "floor", "round", "sign"}) ||
         op.name().find("quantize") != std::string_view::npos ||
         (result.scalar_type() != at::kBool &&
          (!result.is_floating_point() || result.element_size() == 1));
}

// The results of the same call with its dropout off, if it has a switch.
Tensors WithoutDropout(const OperatorCall& op) {
  const c10::FunctionSchema& schema = op.handle().schema();
  std::vector<c10::IValue> stack = op.arguments();
  if (const auto trains = schema.argumentIndexWithName("train")) {
    stack.at(*trains) = false;
  } else if (const auto share = schema.argumentIndexWithName("dropout_p")) {
    stack.at(*share) = 0.0;
  } else {
    return {};
  }
  op.handle().callBoxed(stack);
  return op.Results(stack);
}

size_t DigestOfDraw(const OperatorCall& op) {
  return absl::HashOf(op.name(), op.Numbers(), NumberOf(op["high"]),
                      NumberOf(op["n"]), NumberOf(op["to"]));
}

}  // namespace

void Calm::BeginSecond(int64_t rows, int64_t all_rows) {
  rows_ = rows;
  all_rows_ = all_rows;
}

bool Calm::TakesRows(const OperatorCall& op) const {
  return !op.tensors().empty() &&
         watch_.Find(op.tensors()[0]).reach >= RowReach::kOwnRow;
}

bool Calm::DropNothing(const OperatorCall& op, const Tensors& results) const {
  if (op.Is({"bernoulli"}) && results[0].is_same(blank_)) {
    results[0].variable_data().fill_(1);
    return true;
  }
  if (!TakesRows(op)) return false;
  const Tensors steady = WithoutDropout(op);
  for (size_t index = 0; index < steady.size(); ++index)
    results.at(index).variable_data().copy_(steady[index]);
  return !steady.empty();
}

bool Calm::Record(const OperatorCall& op, const at::Tensor& result) {
  elements_ += result.numel();
  if (elements_ > kMostDrawn) return false;
  draws_.push_back({DigestOfDraw(op), result.variable_data().clone()});
  return true;
}

bool Calm::Repeat(const OperatorCall& op, const at::Tensor& result) {
  if (draws_.empty() || draws_.front().digest != DigestOfDraw(op)) return false;
  at::Tensor values = std::move(draws_.front().values);
  draws_.pop_front();
  for (int64_t dim = 0; dim < std::min(values.dim(), result.dim()); ++dim) {
    // Rows that are flattened with something else may lie in any order.
    if (values.size(dim) == all_rows_ && result.size(dim) == rows_)
      values = values.narrow(dim, all_rows_ - rows_, rows_);
  }
  if (values.sizes() != result.sizes()) return false;
  result.variable_data().copy_(values);
  return true;
}

void Calm::See(const OperatorCall& op,
               const std::vector<c10::IValue>& outputs) {
  const Tensors results = op.Results(outputs);
  for (const at::Tensor& result : results) {
    tolerance_ = std::max(tolerance_, ToleranceFor(op, result));
    is_erratic_ |= Jumps(op, result);
  }
  if (!results.empty() && TakesRows(op) && IsOnlyAShape(op, op.tensors()[0]))
    blank_ = results[0];
  const bool normalises = op.Is({"batch_norm"}) && op["training"].toBool();
  if (!(normalises || op.IsRandom()) || results.empty()) return;
  const c10::NoGradGuard no_grad;
  if (!normalises && DropNothing(op, results)) return;
  is_erratic_ = is_erratic_ || !HasPlainMemory(results[0]) ||
                !(rows_ == 0 ? Record(op, results[0]) : Repeat(op, results[0]));
}

}  // namespace pipeloom::internal
