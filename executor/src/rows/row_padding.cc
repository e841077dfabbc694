#include "executor/src/rows/row_padding.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "executor/src/run/layout.h"

namespace pipeloom::internal {

void FollowMask(const OperatorCall& op, absl::Span<const RowNote> operands,
                size_t index, const at::Tensor& result, RowNote& note) {
  const RowNote& operand = operands[index];
  const at::Tensor& tensor = op.tensors()[index];
  const bool is_mask =
      op.Is({"add", "mul"}) && !tensor.requires_grad() &&
      std::ranges::count(operands, RowReach::kNothing, &RowNote::reach) == 0;
  const bool moves =
      Aliases(tensor, result) || op.Is({"_to_copy", "cat", "clone", "flatten"});
  note.is_masked |=
      is_mask || KindOf(op.handle()) == OperatorKind::kPut ||
      op.Is({"masked_fill", "where"}) ||
      (operand.is_masked && (moves || IsPointwise(op) || op.Is({"_softmax"})));
  note.has_zero_padding |=
      KindOf(op.handle()) == OperatorKind::kPad ||
      (operand.has_zero_padding && (moves || op.Is({"index_select", "mul"})));
}

bool FeelsLength(const OperatorCall& op, const RowNote& operand,
                 const at::Tensor& result, int64_t dim) {
  const at::Tensor& tensor = op.tensors()[0];
  // No mask keeps these from counting it.
  if (op.Is({"instance_norm", "native_group_norm"})) return dim >= 2;
  if (op.Is({"mean", "std", "std_mean", "var", "var_mean"}))
    return op.TakesDimension(dim);
  if (KindOf(op.handle()) == OperatorKind::kRecurrent) {
    const c10::IValue rows_first = op["batch_first"];
    return rows_first.isBool() && op["bidirectional"].toBool() &&
           dim == (rows_first.toBool() ? 1 : 0);
  }
  if (operand.is_masked) return false;
  if (op.Is({"select"}))
    return op.TakesDimension(dim) && op["index"].toInt() < 0;
  if (op.name().find("pool") != std::string_view::npos)
    return dim >= 2 && result.dim() == tensor.dim() && result.size(dim) == 1;
  if (op.Is({"convolution"})) {
    // One that makes it longer is cut to look backwards alone.
    const std::vector<int64_t> padding = op["padding"].toIntVector();
    return !operand.has_zero_padding && dim >= 2 &&
           result.size(dim) <= tensor.size(dim) &&
           padding.at((dim - 2) % padding.size()) > 0;
  }
  // Attention leaves out a mask that would hide nothing.
  return op.WorksAlong() && op.TakesDimension(dim) &&
         !op.Is({"cumprod", "cumsum", "nansum", "sum"}) &&
         (!op.Is({"_softmax"}) ||
          std::ranges::count(tensor.sizes(), tensor.size(dim)) == 1 ||
          tensor.size(dim) == 1);
}

}  // namespace pipeloom::internal
