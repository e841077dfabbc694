// How a loss function has come to a tensor, whatever its tensors held.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_RECIPE_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_RECIPE_H_

#include <cstdint>

#include "executor/src/operators/operator_call.h"

namespace pipeloom::internal {

class OpNotes;

struct Recipe {
  // A digest of the operators, and of the host's numbers that they took.
  uint64_t digest = 0;
  // The same, with the numbers told only from 0.
  uint64_t outline = 0;
  // The same, with each told to a factor of 4. A trial shows nothing of a term
  // whose factor is still too small to matter.
  uint64_t magnitudes = 0;
  // It is sure to work row by row, and scales by no number that might have been
  // computed from the sizes.
  bool is_plain = true;
  bool is_random = false;
};

// `rows` are the microbatch's.
Recipe FollowRecipe(const OperatorCall& op, const at::Tensor& result,
                    const OpNotes& notes, double rows);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_RECIPE_H_
