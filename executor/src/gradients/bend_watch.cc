#include "executor/src/gradients/bend_watch.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {
namespace {

bool Scales(const OperatorCall& op) {
  return op.Is({"_foreach_div", "_foreach_mul", "div", "mul"}) &&
         std::ranges::any_of(op.Numbers(), [](double number) {
           return number != 0 && number != 1;
         });
}

// `count` of its operands come from the gradient.
bool Bends(const OperatorCall& op, size_t count) {
  std::string_view name = op.name();
  if (name.starts_with("_foreach_")) name.remove_prefix(9);
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (is({"add", "addcdiv", "addcmul", "lerp", "rsub", "sub"}))
    return count < op.tensors().size() || op.tensors().size() == 1;
  return is({"abs",
             "amax",
             "clamp",
             "clamp_max",
             "clamp_min",
             "clip",
             "ge",
             "gt",
             "hardtanh",
             "kthvalue",
             "le",
             "linalg_norm",
             "linalg_vector_norm",
             "lt",
             "max",
             "maximum",
             "min",
             "minimum",
             "norm",
             "pow",
             "quantile",
             "renorm",
             "round",
             "sign",
             "square",
             "std",
             "tanh",
             "topk",
             "var"});
}

}  // namespace

bool BendWatch::Gather(const at::Tensor& tensor, Marks& marks) const {
  bool is_derived = false;
  for (const auto& [each, own] : derived_) {
    if (!Aliases(tensor, each)) continue;
    is_derived = true;
    if (marks.bend.empty()) marks.bend = own.bend;
    if (marks.scaling.empty()) marks.scaling = own.scaling;
  }
  return is_derived;
}

void BendWatch::Follow(const at::Tensor& gradient) {
  if (Marks marks; !Gather(gradient, marks))
    derived_.emplace_back(gradient, marks);
}

void BendWatch::See(const OperatorCall& op,
                    const std::vector<c10::IValue>& outputs) {
  // An average over ranks may be taken again and again.
  has_averaged_ |= op.IsCollective();
  Marks marks;
  if (op.IsRandom()) marks.bend = op.name();
  size_t count = 0;
  for (const at::Tensor& tensor : op.tensors())
    count += Gather(tensor, marks) ? 1 : 0;
  // Zeros are as linear as anything, and sums start from them.
  if (op.Is({"new_zeros", "zero", "zeros", "zeros_like"})) {
    marks = {};
  } else if (count == 0 && marks.bend.empty()) {
    return;
  }
  if (marks.bend.empty() && Bends(op, count)) marks.bend = op.name();
  if (marks.scaling.empty() && is_sum_ && Scales(op)) marks.scaling = op.name();
  for (at::Tensor& result : op.Results(outputs))
    derived_.emplace_back(std::move(result), marks);
}

std::string BendWatch::Clipping(const at::Tensor& result) const {
  Marks marks;
  Gather(result, marks);
  const bool clips = std::ranges::any_of(
      std::array{"clamp", "clamp_max", "clamp_min", "clip", "norm", "sign",
                 "tanh"},
      [&](const char* end) { return marks.bend.ends_with(end); });
  return clips ? marks.bend : "";
}

void BendWatch::Check(const at::Tensor& result, const std::string& what) const {
  Marks marks;
  Gather(result, marks);
  const std::string& bend =
      marks.bend.empty() && !has_averaged_ ? marks.scaling : marks.bend;
  TORCH_CHECK(bend.empty(), what, " through ", bend,
              ", and would do so for each microbatch and not once; do that "
              "after the step, or turn `check_rows` off");
}

}  // namespace pipeloom::internal
