// What all ranks of a run agree on.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_JOB_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_JOB_H_

#include <chrono>

#include "absl/status/statusor.h"
#include "examples/train_gpt/corpus.h"
#include "examples/train_gpt/flags.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/layers.h"
#include "pipeloom/ir/schedule.h"

namespace gpt {

struct Job {
  Flags flags;
  pipeloom::Schedule schedule;
  pipeloom::LayerSplit split;
  pipeloom::Costs costs;
  Corpus corpus;
  // Of one step, over all pipelines.
  int rows = 0;

  int world_size() const { return schedule.num_ranks() * flags.data_parallel; }
  std::chrono::milliseconds timeout() const {
    return std::chrono::ceil<std::chrono::milliseconds>(
        std::chrono::duration<double>(flags.timeout_seconds));
  }
  // Ranks start at different times, and the first step is slow.
  std::chrono::milliseconds start_timeout() const {
    return 3 * timeout() + std::chrono::seconds(30);
  }
};

// Reads the files that `flags` name, and checks that all fits together and that
// the results can be written, so that a mistake shows before any rank starts.
absl::StatusOr<Job> LoadJob(const Flags& flags);

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_JOB_H_
