// Where a batch's rows lie in a tensor, and where an operator takes them.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_AXIS_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_AXIS_H_

#include <cstdint>
#include <optional>

#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

struct RowAxis {
  int64_t dim = 0;
  // The dimension is the rows in order, or the rows times something within
  // each, as after flattening. Otherwise they are spread over it in any way.
  bool is_outer = true;
  // A reshape leaves open which dimension of size 1 stands for a lone row.
  bool is_guess = false;
};

// What an operator does with one operand's rows.
struct RowFate {
  // Empty if the result has none, or if there is no telling where they are.
  std::optional<RowAxis> axis;
  // An element of the result depends on several rows.
  bool joins = false;
  // The operand's positions along its rows were looked up by an index.
  bool is_indexed = false;
  // A lone row was spread over a longer dimension.
  bool is_broadcast = false;
};

enum class OperatorKind {
  kOther,
  kAttention,
  // Concatenates, gathers or scatters along its `dim`.
  kMove,
  kBroadcast,
  kDrop,
  kFlatten,
  kIndex,
  kInsert,
  kLayerNorm,
  // Lists the elements that a mask picks.
  kList,
  // Makes rows of one length, from sequences of several.
  kPad,
  kPart,
  kPermute,
  kProduct,
  kPut,
  kRecurrent,
  kReshape,
  kUntold,
  // It follows the general rules, and what it calls is its own affair.
  kWhole,
};

OperatorKind KindOf(const c10::OperatorHandle& handle);
bool IsPointwise(const OperatorCall& op);
// Whether it only calls other operators, and has no rule of its own here.
bool IsComposite(const c10::OperatorHandle& handle);

// For the rows at `axis` of `op.tensors()[operand]`. A dimension of size 1 can
// stand for them only if the microbatch `may_be_lone`.
RowFate FateOfRows(const OperatorCall& op, size_t operand, RowAxis axis,
                   const at::Tensor& result, bool may_be_lone);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_AXIS_H_
