// Autograd makes a tensor of each gradient, and then adds that to the weight's.
// For a large weight and a small microbatch, this takes as long as computing
// it.

#ifndef PIPELOOM_EXECUTOR_SRC_AUTOGRAD_IN_PLACE_H_
#define PIPELOOM_EXECUTOR_SRC_AUTOGRAD_IN_PLACE_H_

#include "executor/src/autograd/backward_pass.h"

namespace pipeloom::internal {

// Has the matrix products behind `seeds`, and on the CPU the embeddings, add
// straight to their weights' gradients. It passes over small weights, and
// wherever a hook could tell.
void AccumulateInPlace(const Seeds& seeds, const GraphSurvey& survey);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AUTOGRAD_IN_PLACE_H_
