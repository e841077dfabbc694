// How values go from operands to results in the trainer's code between steps.

#ifndef PIPELOOM_EXECUTOR_SRC_UPDATES_FLOW_H_
#define PIPELOOM_EXECUTOR_SRC_UPDATES_FLOW_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "executor/src/operators/operator_call.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// Whether it has some, in memory of its own.
bool HasElements(const at::Tensor& tensor);

// The part of its memory over which a tensor lies.
struct Bytes {
  static Bytes Of(const at::Tensor& tensor);

  int64_t size() const { return end - begin; }
  bool Meets(const Bytes& other) const {
    return begin < other.end && other.begin < end;
  }
  bool Covers(const Bytes& other) const {
    return begin <= other.begin && other.end <= end;
  }
  // Whether it could be no more than a number for each of so many weights.
  bool IsSummaryOf(int64_t num_weights) const {
    return size() <= num_weights * int64_t{sizeof(double)};
  }

  int64_t begin;
  int64_t end;
};

// Whether each result comes from the same place in each of its lists.
bool GoesByPlace(const OperatorCall& op);
Tensors OperandsAt(const OperatorCall& op, size_t place);
// Whether it has written to `result`, which is otherwise a view of an operand.
bool Writes(const OperatorCall& op, const Tensors& operands,
            const at::Tensor& result);

// Whether it is a collective that may bring in the other stages' share, as one
// does over any other group than the stages' replicas and shards.
bool LeavesStage(const OperatorCall& op, const ExecutorOptions& options);

// A place in the trainer's code, as "in train.py:7", or else "after a step".
using CodePlace = std::shared_ptr<const std::string>;
CodePlace Locate(const ExecutorOptions& options);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_UPDATES_FLOW_H_
