// Trials show nothing of a statistic over rows that is the same in all of a
// step's microbatches, so replicas must agree on it.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_EVEN_STATISTIC_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_EVEN_STATISTIC_H_

#include <optional>
#include <vector>

#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// A trainer may never reduce, and an accumulation is far shorter.
inline constexpr size_t kMostStepsKept = 4096;

// Methods may throw what libtorch throws.
class EvenStatistic {
 public:
  // Those of one loss. It does not wait for the device.
  void Add(const Tensors& statistics, int microbatch);
  // One number that moves with all of them since the last call, or NaN if they
  // have differed within a step. It waits for the device.
  std::optional<double> Take();

 private:
  // The least and the greatest of each step's digests.
  std::vector<Tensors> steps_;
  int latest_microbatch_ = 0;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_EVEN_STATISTIC_H_
