// One Step() or Evaluate(): its arguments and its result.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_CALL_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_CALL_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/batch.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

// `batch` may be const.
template <typename AnyBatch, typename Visit>
void ForEachTensor(AnyBatch& batch, Visit visit) {
  for (auto& tensor : batch.inputs) visit(tensor);
  for (auto& tensor : batch.targets) visit(tensor);
  for (auto& entry : batch.side) visit(entry.second);
}

// Those of the first tensor that has any.
std::optional<int64_t> RowsOf(const Tensors& tensors);
std::optional<int64_t> RowsOf(const Batch& batch);

struct Call {
  // Empty on a rank that was given no data.
  std::vector<Batch> microbatches;
  // With what the ranks have agreed on.
  StepOptions options;
  int64_t step = 0;
  // It is Step(), even if the schedule has no backward.
  bool is_step = true;
  bool training = true;
  bool has_last_stage = false;
  // Its microbatches are one batch, split along the first dimension.
  bool is_split = false;
  // The microbatches that count. Those of an evaluation that has fewer than the
  // schedule are filled up with its last.
  int active = 0;
  // No rank's stages skip their reductions.
  bool reduces = true;
  StepResult result;
  // Each microbatch's loss, less the added terms that are weighed apart.
  Tensors weighed_losses;

  const Batch& microbatch(int index) const;
  // Changes with the shapes and types of the batch.
  uint64_t Signature() const;
};

// Splits `batch` into the call's microbatches, if it is not null. Checks the
// arguments.
absl::Status PrepareCall(Call& call, const Batch* batch,
                         const ExecutorOptions& options, int num_microbatches);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_CALL_H_
