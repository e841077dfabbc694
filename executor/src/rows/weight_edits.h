// Refuses a forward that moves a weight, as it would for each microbatch.

#ifndef PIPELOOM_EXECUTOR_SRC_ROWS_WEIGHT_EDITS_H_
#define PIPELOOM_EXECUTOR_SRC_ROWS_WEIGHT_EDITS_H_

#include <cstddef>
#include <map>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/rows/effect_watch.h"

namespace pipeloom::internal {

// For the forwards of one stage in one call. The first may do anything, such as
// merging an adapter, and the others what changes nothing, such as clamping.
class WeightEdits {
 public:
  // `effects` has seen the latest forward.
  absl::Status Check(const Tensors& weights, const EffectWatch& effects,
                     Audit& audit);
  // Whether it has added to one, as for an average that has yet to fall behind.
  bool may_move_later() const { return may_move_later_; }

 private:
  bool is_first_ = true;
  bool may_move_later_ = false;
  // By their positions: of the weights that a forward has written to.
  std::map<size_t, at::Tensor> samples_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_ROWS_WEIGHT_EDITS_H_
