// One rank's share of a run. This is where pipeloom's executor is embedded.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_TRAINER_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_TRAINER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "examples/train_gpt/job.h"
#include "pipeloom/executor/transport.h"

namespace gpt {

// The groups that a rank belongs to.
struct Groups {
  std::shared_ptr<pipeloom::Transport> pipeline;
  // Null if there is one pipeline.
  std::shared_ptr<pipeloom::Transport> data_parallel;
};

// Trains to the last step. Returns false if --check has found a difference. Any
// failure aborts the groups, so that the other ranks end too.
absl::StatusOr<bool> Train(const Job& job, const Groups& groups);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_TRAINER_H_
