#include "executor/src/rows/calm.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <optional>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

// A loop that draws until it gets something else must end.
constexpr int kMostDraws = 4096;
// Among fewer elements, hardly any lies within a rounding error of a step.
constexpr int64_t kFewChoices = 1024;

double ToleranceFor(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() || tensor.scalar_type() == at::kDouble)
    return 0;
  if (tensor.element_size() < 4) return 0.1;
  // An accelerator may multiply float32 with ten bits.
  return tensor.is_cpu() ? 1e-3 : 2e-2;
}

bool Jumps(const OperatorCall& op, const at::Tensor& result) {
  if (op.Is({"batch_norm"})) return op["training"].toBool();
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

// A value that it could have drawn.
std::optional<double> TypicalDraw(const OperatorCall& op) {
  const auto given = [&](const char* name, double otherwise) {
    return NumberOf(op[name]).value_or(otherwise);
  };
  if (op.Is({"bernoulli"})) return 1;
  if (op.Is({"randint", "randint_like"})) return given("low", 0);
  if (op.Is({"exponential", "normal", "rand", "rand_like", "randn",
             "randn_like", "uniform"}))
    return given("mean", 0) + (given("from", 0) + given("to", 1)) / 2;
  return std::nullopt;
}

}  // namespace

void Calm::See(const OperatorCall& op,
               const std::vector<c10::IValue>& outputs) {
  const Tensors results = op.Results(outputs);
  for (const at::Tensor& result : results) {
    tolerance_ = std::max(tolerance_, ToleranceFor(result));
    is_erratic_ |= Jumps(op, result);
  }
  if (!op.IsRandom() || results.empty()) return;
  const c10::NoGradGuard no_grad;
  const std::optional<double> typical = TypicalDraw(op);
  const Tensors steady = WithoutDropout(op);
  if (++draws_ > kMostDraws || (!typical && steady.empty())) {
    is_erratic_ = true;
  } else if (typical) {
    results[0].variable_data().fill_(*typical);
  }
  for (size_t index = 0; index < steady.size(); ++index)
    results.at(index).variable_data().copy_(steady[index]);
}

}  // namespace pipeloom::internal
