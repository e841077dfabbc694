// What is known of a batch's rows in one tensor, and how an operator's result
// gets that from its operands.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_NOTE_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_NOTE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_axis.h"

namespace pipeloom::internal {

// Where rows were first joined.
struct RowCause {
  enum class Kind {
    kOperator,
    // The positions that a mask picks in all rows.
    kList,
    // The greatest or the least of some integers, such as a length.
    kLongest,
    // The least or the greatest of some floating-point numbers.
    kExtreme,
    // Each row against each other one.
    kPairs,
    kEarlierMicrobatch,
  };

  Kind kind = Kind::kOperator;
  // A clause for a message. For the last kind it is written at the first use.
  std::string text;
};

// What a tensor's values depend on. A result has its operands' highest.
enum class RowReach : uint8_t {
  kNothing,
  // Random integers, which may serve to shuffle rows.
  kChance,
  // Each element's own row.
  kOwnRow,
  // Several rows: a statistic, or positions among them. Those do no harm as
  // indices, which is how a router sends rows to experts and back.
  kJoined,
  // That has gone into the values of rows.
  kCoupled,
  // And those have passed a layer with weights.
  kLayered,
};

struct RowNote {
  bool Is(RowCause::Kind kind) const { return cause && cause->kind == kind; }
  // Takes the other's reach and cause, if that is higher.
  void Raise(const RowNote& other);

  RowReach reach = RowReach::kNothing;
  std::optional<RowAxis> axis;
  // From kJoined on.
  std::shared_ptr<const RowCause> cause;
  // If it is of some rows that were taken out: the first of them.
  std::optional<int64_t> first_row;
  // It has the microbatch's number of rows, in another order.
  bool is_shuffled = false;
  // It comes from something that takes a gradient, and so is no mask.
  bool is_learnt = false;
  // Its padding may have been given values that do no harm.
  bool is_masked = false;
  // Its padding is the zeros that padded it.
  bool has_zero_padding = false;
  // If it compares either of those with a number: that number.
  std::optional<double> threshold;
  // If it compares activations with a number: that number.
  std::optional<double> bound;
  // The most operators on any way to it from the stage's inputs.
  int depth = 0;
};

// The host's numbers that one forward has computed with, by their places, to
// which a second on some of the same rows must keep.
struct KnownNumbers {
  // Records it in the first forward.
  bool IsNew(const std::string& site, double number, bool is_first);

  double tolerance = 0;
  // Says what a new one changes with, for a message.
  std::string reason;
  absl::flat_hash_map<std::string, std::vector<double>> by_site;
};

// What notes need to know of the forward around them.
struct RowScene {
  // ExecutorOptions'.
  const std::function<std::string()>& locate;
  // The microbatch's, or 0 if this rank does not know.
  int64_t rows = 0;
  // By an operator and its place: the lengths within a row along which it has
  // worked in the first forward.
  absl::flat_hash_map<std::string, absl::flat_hash_set<int64_t>> lengths;
  // In a trial.
  std::optional<KnownNumbers> numbers;
  bool is_first = true;
};

// The operator, and its place in the trainer's code if that is known.
std::string SiteOf(const OperatorCall& op, const RowScene& scene);

// The error for a stage whose rows act on each other.
absl::Status RefuseRows(const std::string& why);

// Whether the operand's values play no part in the result.
bool IsOnlyAShape(const OperatorCall& op, const at::Tensor& operand);

// `operands` are the notes of `op.tensors()`, and `position` is the result's
// among the operator's.
RowNote DeriveNote(const OperatorCall& op, absl::Span<const RowNote> operands,
                   const at::Tensor& result, int position, RowScene& scene);
// The same for one that tells the host whether all elements pass a bound.
RowNote NoteOfVerdict(const OperatorCall& op,
                      absl::Span<const RowNote> operands,
                      const RowScene& scene);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_NOTE_H_
