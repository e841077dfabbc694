// Keeps the microbatches' backwards out of the graph that made the batch.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_BATCH_TAPE_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_BATCH_TAPE_H_

#include <string>
#include <vector>

#include "executor/src/gradients/account.h"
#include "executor/src/run/call.h"
#include "pipeloom/executor/tape.h"

namespace pipeloom::internal {

// Autograd frees that graph at its first backward, so it gets just one.
class BatchTape {
 public:
  // Swaps each of the call's tensors that needs a gradient for a stand-in.
  BatchTape(Call& call, const Account& account);

  // Runs that backward, on what the stand-ins got over `divisor`. Returns the
  // names of the side inputs that got any.
  std::vector<std::string> Backward(double divisor);

 private:
  Tape stand_ins_;
  Tensors originals_;
  // Empty for what is no side input.
  std::vector<std::string> names_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_BATCH_TAPE_H_
