// The numbers that a forward's host reads of its rows' data, such as the
// longest row's length. What it does with them shows only once they differ
// between microbatches.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_ROW_READS_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_ROW_READS_H_

#include <map>
#include <string>
#include <vector>

#include "executor/src/operators/operator_call.h"
#include "executor/src/rows/row_note.h"

namespace pipeloom::internal {

// Of one forward.
class RowReads {
 public:
  // By an operator and its place.
  using Numbers = std::map<std::string, double>;

  // `operands` are the notes of `op.tensors()`.
  void See(const OperatorCall& op, absl::Span<const RowNote> operands,
           const std::vector<c10::IValue>& outputs, const RowScene& scene);

  // The greatest that each has read.
  const Numbers& greatest() const { return greatest_; }
  // Those that it has read of the first row alone, and not cut anything to.
  Numbers OfFirstRow() const {
    return has_read_others_ ? Numbers() : of_first_row_;
  }

 private:
  void Add(const std::string& site, double number);

  Numbers greatest_;
  Numbers of_first_row_;
  bool has_read_others_ = false;
};

// Of one stage's forwards in all calls.
class RowReadHistory {
 public:
  // Fails if the stage goes by each microbatch's first row.
  absl::Status Add(const RowReads& reads);
  void EndCall();

  // Whether something has been the same in all microbatches of each call.
  bool awaits_variety() const;

 private:
  // True once it has differed, and that call has ended.
  std::map<std::string, bool> has_varied_;
  // The rest is of one call.
  std::vector<std::string> varying_;
  RowReads::Numbers greatest_;
  RowReads::Numbers of_first_row_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_ROW_READS_H_
