// Follows a batch's rows through a stage's operators, to find where they act on
// each other. There a microbatch would not give what the whole batch does.
//
// It goes by dimensions and not by values, so one row is mostly enough. Where
// it loses sight of the rows, it finds nothing.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_WATCH_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_WATCH_H_

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/by_memory.h"
#include "executor/src/rows/read_numbers.h"
#include "executor/src/rows/row_note.h"
#include "executor/src/rows/row_reads.h"

namespace pipeloom::internal {

// It serves the forwards of one stage in one call, each under an OperatorTap.
class RowWatch {
 public:
  // What the host went on with, after it had read something of several rows.
  struct Choice {
    std::vector<double> numbers;
    // It may only have gone to a log, unless the outputs took another way.
    bool may_be_idle = false;
  };
  // By a clause for a message.
  using Choices = std::map<std::string, Choice>;

  // `locate` is ExecutorOptions'.
  explicit RowWatch(const std::function<std::string()>& locate)
      : scene_{locate} {}

  // What the latest forward has left behind is another microbatch's from now.
  // `rows` are the next one's, or 0.
  void NextMicrobatch(int64_t rows);
  void Set(const at::Tensor& tensor, const RowNote& note);
  void Forget(const at::Tensor& tensor);
  RowNote Find(const at::Tensor& tensor) const;
  // What is left of the rows of the latest forward.
  std::vector<c10::Storage> OwnRows() const;
  // What is left of anything that the forwards have made of rows.
  std::vector<c10::Storage> MadeOfRows() const;
  // Fails if the rows have acted on each other on the way to a stage's outputs.
  absl::Status Judge(absl::Span<const at::Tensor> outputs) const;
  // Of the tensor whose gradient is that input of `node`, if an operator has
  // taken it or Keep() has been shown it.
  std::optional<RowNote> NoteAt(const torch::autograd::Node& node,
                                uint32_t input) const;
  RowNote Keep(const at::Tensor& tensor);
  // Whether a tensor of those sizes would have something for each row, going by
  // the shapes that it has seen the rows in.
  bool FitsRows(at::IntArrayRef sizes) const;
  std::optional<KnownNumbers>& numbers() { return scene_.numbers; }

  const RowReads& reads() const { return reads_; }
  const Choices& choices() const { return choices_; }
  // Whether the host has branched on an extreme or on whether any row has
  // something, or has gone by a place that a statistic picks, as it may do
  // otherwise in any microbatch.
  bool has_branched() const { return has_branched_; }

  static bool LooksInto(const OperatorCall& op) {
    return IsComposite(op.handle()) && !op.Is({"resolve_neg"});
  }
  void See(const OperatorCall& op, const std::vector<c10::IValue>& outputs);

 private:
  struct Memory {
    // What has been written to any part of it.
    RowNote written;
    // By a digest of their offsets, sizes and strides.
    absl::flat_hash_map<uint64_t, RowNote> views;
  };

  void Record(const OperatorCall& op, const at::Tensor& result,
              const RowNote& note);
  void RecordShape(const at::Tensor& tensor, const RowNote& note);
  void RecordRead(const RowNote& read, const c10::IValue& value);
  void RecordPlaces(const OperatorCall& op, const RowNote& operand);
  void ExcuseBranch(const OperatorCall& op, absl::Span<const RowNote> operands);

  RowScene scene_;
  int forwards_ = 0;
  ByMemory<Memory> memory_;
  // By a node's sequence number and its input.
  absl::flat_hash_map<std::pair<uint64_t, uint32_t>, RowNote> by_node_;
  // Digests of their first sizes, from the rows' own on.
  absl::flat_hash_set<size_t> shapes_;
  RowReads reads_;
  ReadNumbers read_numbers_;
  Choices choices_;
  // The choice for which the host last read a floating statistic, or a place
  // that one has picked.
  std::string last_read_;
  // The latest choice by a bound, and that bound.
  std::pair<std::string, double> last_branch_;
  bool has_read_a_place_ = false;
  bool has_branched_ = false;
  std::optional<size_t> last_any_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_WATCH_H_
