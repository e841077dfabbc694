// One Step() or Evaluate(): its arguments, and how its losses add up.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_CALL_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_CALL_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/executor/batch.h"
#include "pipeloom/executor/options.h"

namespace pipeloom::internal {

struct Call {
  // Empty on a rank that was given no data.
  const std::vector<Batch>& microbatches;
  const StepOptions& options;
  int64_t step = 0;
  bool training = true;
  bool has_last_stage = false;
  // Each microbatch's share of the loss. Empty unless this rank computes one.
  std::vector<double> loss_weights;
  // The shares were taken to be equal, for want of any data to count rows in.
  // The outputs must then bear that out, by all having `output_rows`.
  bool assumes_equal_rows = false;
  int64_t output_rows = kNone;
  StepResult result;

  const Batch& microbatch(int index) const;
};

// Checks the call's arguments, and fills in its loss weights.
absl::Status PrepareCall(Call& call, const ExecutorOptions& options,
                         int num_microbatches);

// Sets `result.loss` from the microbatches' losses, once.
void TotalLoss(Call& call);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_CALL_H_
