// Whether the padding up to the longest row shows in an operator's result.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_PADDING_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_PADDING_H_

#include <cstddef>
#include <cstdint>

#include "executor/src/rows/row_note.h"

namespace pipeloom::internal {

// Gives `note`, the result's, what one operand tells of its padding.
void FollowMask(const OperatorCall& op, absl::Span<const RowNote> operands,
                size_t index, const at::Tensor& result, RowNote& note);

// Whether `result` changes with the padding at the end of that dimension of the
// first operand.
bool FeelsLength(const OperatorCall& op, const RowNote& operand,
                 const at::Tensor& result, int64_t dim);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_PADDING_H_
