// The data of one step.

#ifndef PIPELOOM_EXECUTOR_BATCH_H_
#define PIPELOOM_EXECUTOR_BATCH_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom {

// A whole batch, or one microbatch. A rank need only fill in what its own
// stages use.
struct Batch {
  // For the first stage.
  Tensors inputs;
  // For the loss, on the last stage's rank.
  Tensors targets;
  // For any stage, by name: masks, positions and the like.
  std::map<std::string, at::Tensor, std::less<>> side;
};

// Splits every tensor along its first dimension into `count` views, whose
// sizes differ by at most one row. Scalars, undefined tensors and side inputs
// of one row go to every microbatch as they are.
//
// Returns InvalidArgument if the tensors differ in their number of rows, or
// have fewer rows than `count`.
absl::StatusOr<std::vector<Batch>> SplitBatch(const Batch& batch, int count);

}  // namespace pipeloom

#endif  // PIPELOOM_EXECUTOR_BATCH_H_
