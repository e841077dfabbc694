// What a run prints and logs as it goes.

#ifndef PIPELOOM_EXAMPLES_TRAIN_GPT_PROGRESS_H_
#define PIPELOOM_EXAMPLES_TRAIN_GPT_PROGRESS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "examples/train_gpt/job.h"

namespace gpt {

// Writes a whole line at once, so that those of several ranks do not mix.
void Print(const std::string& line);

struct StepReport {
  // Counted from 1.
  int64_t step = 0;
  double loss = 0;
  std::optional<double> gradient_norm;
  std::optional<double> validation_loss;
  // Of the step and the optimiser, without validation or a checkpoint.
  double seconds = 0;
};

// One rank of the job has it.
class Progress {
 public:
  // Prints what is being trained, and how. `done` steps precede this run's.
  Progress(const Job& job, int64_t done, int64_t last_step);

  absl::Status Report(const StepReport& report);

 private:
  const Job& job_;
  int64_t first_step_;
  int64_t last_step_;
  // Since the last printed line.
  int64_t steps_ = 0;
  double seconds_ = 0;
};

}  // namespace gpt

#endif  // PIPELOOM_EXAMPLES_TRAIN_GPT_PROGRESS_H_
