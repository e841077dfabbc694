#include "executor/src/rows/split_tables.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "executor/src/rows/row_axis.h"
#include "executor/src/rows/row_marks.h"

namespace pipeloom::internal {

SplitTables::SplitTables(const Call& call, int microbatch)
    : rows_(call.options.batch_rows.value_or(0)),
      parts_(SplitParts(call, microbatch)) {}

bool SplitTables::IsPart(const at::Tensor& tensor) const {
  return derived_.Find(tensor) != nullptr ||
         std::ranges::any_of(parts_, [&](const at::Tensor& part) {
           return Aliases(part, tensor) && part.sizes() == tensor.sizes();
         });
}

bool SplitTables::LinesUp(const at::Tensor& part,
                          const at::Tensor& other) const {
  return other.dim() > part.dim() && part.size(0) == 1 &&
         other.size(-part.dim()) == rows_;
}

void SplitTables::See(const OperatorCall& op,
                      const std::vector<c10::IValue>& outputs) {
  const Tensors& operands = op.tensors();
  const bool broadcasts =
      IsPointwise(op) ||
      op.Is({"binary_cross_entropy", "binary_cross_entropy_with_logits"});
  if (!broadcasts && !op.Is({"clone", "to", "type_as"})) return;
  for (const at::Tensor& part : operands) {
    if (!IsPart(part)) continue;
    for (const at::Tensor& result : op.Results(outputs)) {
      if (HasPlainMemory(result) && result.sizes() == part.sizes())
        derived_.Set(result, true);
    }
    if (!broadcasts || std::ranges::none_of(operands, [&](const auto& other) {
          return HasPlainMemory(other) && LinesUp(part, other);
        }))
      continue;
    status_.Update(absl::FailedPreconditionError(absl::StrFormat(
        "a tensor of the batch was split, since it has as many entries as the "
        "batch has rows (%d), but %s spreads it over another dimension, as it "
        "would the weights of classes; wrap it in pipeloom.Whole",
        rows_, std::string(op.name()))));
  }
}

}  // namespace pipeloom::internal
