#include "executor/src/loss/term_watch.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "executor/src/autograd/backward_pass.h"
#include "executor/src/loss/op_shape.h"
#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

using torch::autograd::Edge;

Edge EdgeOf(const at::Tensor& tensor) {
  return {tensor.grad_fn(), static_cast<uint32_t>(tensor.output_nr())};
}

bool HasRealElements(const at::Tensor& tensor) {
  return HasPlainMemory(tensor) && !IsSubclass(tensor) && !tensor.is_complex();
}

// It has the same place in the graph, and misses any later edit.
at::Tensor Snapshot(const at::Tensor& number) {
  if (number.requires_grad() && number.is_leaf()) return number;
  at::Tensor copy = number.detach().clone();
  if (number.grad_fn())
    torch::autograd::impl::set_gradient_edge(copy, EdgeOf(number));
  return copy;
}

void StartAt(const at::Tensor& number, Term& term) {
  term.number = Snapshot(number);
  term.scale = 1;
  term.factors = term.divisors = {};
}

// One goes before a node's tensor hooks, and one after them.
class SameGradient final : public torch::autograd::FunctionPreHook {
 public:
  explicit SameGradient(std::shared_ptr<at::Tensor> before)
      : before_(std::move(before)) {}

  Tensors operator()(const Tensors& gradients) override {
    const at::Tensor& gradient = gradients.at(0);
    if (!before_->defined()) {
      if (gradient.defined()) *before_ = gradient.clone();
      return {*before_};
    }
    TORCH_CHECK(
        gradient.is_same(*before_) && gradient._version() == 0,
        "a hook changes the gradient of a sum whose terms divide by "
        "different things; scale the terms instead, or set `reduction`");
    return gradients;
  }

 private:
  const std::shared_ptr<at::Tensor> before_;
};

bool HasOtherHooksThanTensors(torch::autograd::Node& node) {
  auto of_tensors = std::exchange(node.tensor_pre_hooks(), {});
  const bool has_others = HasHooks(node);
  node.tensor_pre_hooks() = std::move(of_tensors);
  return has_others;
}

bool KeepsTheSum(const OperatorCall& op) {
  return op.Is({"alias", "clone", "contiguous", "detach", "flatten", "reshape",
                "squeeze", "sum", "to", "type_as", "unsqueeze", "view"});
}

}  // namespace

at::Tensor Term::Value(c10::Device device) const {
  const auto widen = [&](const at::Tensor& tensor) {
    return (tensor.numel() == 1 ? tensor.reshape({}) : tensor.flatten()[place])
        .to(at::kDouble);
  };
  at::Tensor value = widen(number);
  if (scale != 1) value = value * scale;
  for (const at::Tensor& factor : factors) value = value * widen(factor);
  for (const at::Tensor& divisor : divisors) value = value / widen(divisor);
  // A copy from the host would wait for the device.
  return value.device() == device || !value.is_cpu()
             ? value.to(device)
             : at::zeros({}, value.options().device(device)) + value;
}

at::Tensor Term::Factor(c10::Device device) const {
  return Term{at::full({}, scale, at::dtype(at::kDouble).device(device)), 1,
              factors, divisors, place}
      .Value(device);
}

void Term::KeepHooksFromChanging() const {
  auto& hooks = number.grad_fn()->tensor_pre_hooks();
  const auto before = std::make_shared<at::Tensor>();
  hooks.insert(hooks.begin(), std::make_unique<SameGradient>(before));
  hooks.push_back(std::make_unique<SameGradient>(before));
}

void TermWatch::Sum::Add(Sum other, double scale) {
  for (Term& term : other.terms)
    terms.emplace_back(std::move(term)).scale *= scale;
  edges.insert(edges.end(), other.edges.begin(), other.edges.end());
}

const TermWatch::Sum* TermWatch::Find(const at::Tensor& tensor) const {
  const Sum* sum = sums_.Find(tensor);
  return sum != nullptr && sum->edges.front() == EdgeOf(tensor) ? sum : nullptr;
}

void TermWatch::Expect(const OperatorCall& op) {
  edited_.reset();
  edited_sum_.reset();
  if (!op.handle().schema().is_mutable() || op.tensors().empty() ||
      !HasRealElements(op.tensors()[0]) || op.tensors()[0].numel() != 1)
    return;
  edited_ = Snapshot(op.tensors()[0]);
  if (const Sum* sum = Find(op.tensors()[0])) edited_sum_ = *sum;
}

std::optional<TermWatch::Sum> TermWatch::SumOf(const OperatorCall& op,
                                               const c10::IValue& operand,
                                               const Reading& reading) const {
  if (const std::optional<double> number = NumberOf(operand)) {
    if (number == 0) return Sum();
    return Sum{{{.number = at::scalar_tensor(*number, at::kDouble)}}};
  }
  if (!operand.isTensor()) return std::nullopt;
  const at::Tensor& tensor = operand.toTensor();
  const bool is_edited = edited_.defined() && tensor.is_same(op.tensors()[0]);
  if (is_edited && edited_sum_) return edited_sum_;
  if (const Sum* sum = Find(tensor); sum != nullptr && !is_edited) return *sum;
  if (!HasRealElements(tensor)) return std::nullopt;
  Term term = {.number = is_edited ? edited_ : Snapshot(tensor),
               .is_reduced = reading.is_reduced(tensor)};
  if (masks_.IsOfMask(tensor) &&
      (!term.is_reduced || tensor.scalar_type() == at::kBool)) {
    term.is_reduced = false;
    term.is_gated = true;
  }
  Sum sum;
  for (; term.place < tensor.numel(); ++term.place) sum.terms.push_back(term);
  return sum;
}

std::optional<TermWatch::Sum> TermWatch::Stack(const OperatorCall& op,
                                               const Reading& reading) const {
  const auto is_list = [](const at::Tensor& each) { return each.numel() != 1; };
  if (std::ranges::any_of(op.tensors(), is_list)) return std::nullopt;
  Sum list;
  int64_t place = 0;
  for (const at::Tensor& each : op.tensors()) {
    std::optional<Sum> sum = SumOf(op, each, reading);
    if (!sum) return std::nullopt;
    for (Term& term : sum->terms) {
      if (is_list(term.number) || std::ranges::any_of(term.factors, is_list) ||
          std::ranges::any_of(term.divisors, is_list))
        return std::nullopt;
      term.place = place;
    }
    list.Add(*std::move(sum), 1);
    ++place;
  }
  return list;
}

bool TermWatch::KeepsPlaces(const OperatorCall& op,
                            const at::Tensor& result) const {
  if (result.numel() == 1) return true;
  const bool scales = op.Is({"div", "mul", "true_divide"});
  return !op.handle().schema().is_mutable() &&
         (scales || !NumberOf(op["other"])) &&
         std::ranges::all_of(op.tensors(), [&](const at::Tensor& each) {
           return each.numel() == result.numel() ||
                  (scales && each.numel() == 1 && Find(each) == nullptr);
         });
}

std::optional<TermWatch::Sum> TermWatch::Scale(const OperatorCall& op,
                                               const at::Tensor& result,
                                               const Reading& reading) const {
  const bool divides = !op.Is({"mul"});
  std::optional<Sum> sum = SumOf(op, op["self"], reading);
  if (!sum || !op["rounding_mode"].isNone()) return std::nullopt;
  if (const std::optional<double> number = NumberOf(op["other"])) {
    if (divides && sum->terms.size() == 1 && reading.shape &&
        reading.shape->means.size() == 1 &&
        reading.shape->means[0].first_divisor) {
      // As in `sum / rows / length`.
      sum->terms[0].mean = reading.shape->means[0];
      StartAt(result, sum->terms[0]);
      return sum;
    }
    for (Term& term : sum->terms) term.scale *= divides ? 1 / *number : *number;
    return sum;
  }
  std::optional<Sum> by = SumOf(op, op["other"], reading);
  const auto is_factor = [](const std::optional<Sum>& each) {
    return each && each->edges.empty() && !each->terms.empty() &&
           !each->terms[0].is_reduced;
  };
  if (!divides && by && is_factor(sum)) std::swap(sum, by);
  if (!is_factor(by)) return std::nullopt;
  const at::Tensor& factor = by.value().terms[0].number;
  // One that does not train may be a count.
  if (divides && training_ && !factor.requires_grad()) return std::nullopt;
  for (Term& term : sum.value().terms) {
    (divides ? term.divisors : term.factors).push_back(factor);
    term.is_gated |= by.value().terms[0].is_gated;
  }
  return sum;
}

std::optional<TermWatch::Sum> TermWatch::Combine(const OperatorCall& op,
                                                 const at::Tensor& result,
                                                 const Reading& reading) const {
  std::vector<std::pair<c10::IValue, double>> operands;
  const at::Tensor& first = op.tensors()[0];
  const bool is_number = result.numel() == 1;
  if (op.Is({"cat", "stack"})) return Stack(op, reading);
  if ((KeepsTheSum(op) || op.Is({"neg"})) &&
      (is_number || result.numel() == first.numel())) {
    operands = {{first, op.Is({"neg"}) ? -1 : 1}};
  } else if (is_number && op.Is({"mean"})) {
    operands = {{first, 1 / static_cast<double>(first.numel())}};
  } else if (op.Is({"add", "rsub", "sub"}) && KeepsPlaces(op, result)) {
    const double alpha =
        NumberOf(op["alpha"]).value_or(1) * (op.Is({"add"}) ? 1 : -1);
    operands = {{op["self"], op.Is({"rsub"}) ? alpha : 1},
                {op["other"], op.Is({"rsub"}) ? 1 : alpha}};
  } else if (op.Is({"div", "mul", "true_divide"}) && KeepsPlaces(op, result)) {
    return Scale(op, result, reading);
  } else if (is_number && (op.Is({"nan_to_num"}) || IsZeroUnless(op))) {
    // It is for a mean over nothing, which has no weight anyway.
    std::optional<Sum> sum = SumOf(op, op["self"], reading);
    if (!sum || sum->terms.size() != 1 || sum->terms[0].scale != 1 ||
        !sum->terms[0].factors.empty() || !sum->terms[0].divisors.empty())
      return std::nullopt;
    StartAt(result, sum->terms[0]);
    return sum;
  }
  if (operands.empty()) return std::nullopt;
  Sum total;
  for (const auto& [operand, scale] : operands) {
    std::optional<Sum> sum = SumOf(op, operand, reading);
    if (!sum) return std::nullopt;
    total.Add(*std::move(sum), scale);
  }
  return total;
}

std::optional<TermWatch::Sum> TermWatch::NewMean(const OperatorCall& op,
                                                 const at::Tensor& result,
                                                 const Reading& reading) const {
  const std::optional<LossShape>& shape = reading.shape;
  if (!reading.reduces || !shape || shape->means.size() != 1 ||
      shape->doubt != Doubt::kNone || reading.division.may_be_floored)
    return std::nullopt;
  Term term = {.number = Snapshot(result),
               .is_reduced = true,
               .mean = shape->means[0],
               .mask = masks_.MaskBehind(op, shape->means[0]),
               .division = reading.division};
  if (!term.mask &&
      (reading.division.by_statistic || masks_.CountsData(op, shape->means[0])))
    return std::nullopt;
  return Sum{{std::move(term)}};
}

void TermWatch::See(const OperatorCall& op, const at::Tensor& result,
                    const Reading& reading) {
  std::optional<Sum> sum;
  if (result.is_floating_point() && !IsSubclass(result) &&
      (!training_ || (c10::GradMode::is_enabled() && result.requires_grad()))) {
    const c10::NoGradGuard no_grad;
    const bool takes_terms =
        edited_sum_ || std::ranges::any_of(op.tensors(), [&](const auto& each) {
          return Find(each) != nullptr;
        });
    sum = takes_terms ? Combine(op, result, reading)
                      : NewMean(op, result, reading);
  }
  if (!sum) return sums_.Erase(result);
  sum->edges.insert(sum->edges.begin(), EdgeOf(result));
  sums_.Set(result, *std::move(sum));
}

std::vector<Term> TermWatch::TermsOf(const at::Tensor& loss) const {
  const Sum* sum = Find(loss);
  const Term whole = {.number = loss, .is_reduced = true};
  if (sum == nullptr) return {whole};
  std::vector<Term> terms = sum->terms;
  for (const Edge& edge : sum->edges) {
    const auto starts_there = [&](const Term& term) {
      return EdgeOf(term.number) == edge;
    };
    if (!edge.is_valid() || !HasHooks(*edge.function) ||
        std::ranges::any_of(terms, starts_there))
      continue;
    if (HasOtherHooksThanTensors(*edge.function)) return {whole};
    const at::Tensor zero =
        edge.function->input_metadata(edge.input_nr).zeros_like();
    if (zero.numel() != 1) return {whole};
    torch::autograd::impl::set_gradient_edge(zero, edge);
    terms.push_back({.number = zero, .scale = 0, .is_for_hooks = true});
  }
  std::map<std::string, int> seen;
  for (Term& term : terms) {
    // As in `output.mean() * 0`, which may stand in for another.
    if (term.scale == 0 && !term.mask) term.mean.reset();
    if (!term.mean) continue;
    const std::string over = term.mask ? term.mask->name : "";
    term.name = absl::StrCat("mean ", ++seen[over], " over ", over);
  }
  return terms;
}

}  // namespace pipeloom::internal
