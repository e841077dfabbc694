// Refuses a forward that cannot mean on a microbatch what it would on the whole
// batch.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_BATCH_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_BATCH_GUARD_H_

#include <c10/util/SmallVector.h>

#include <cstdint>

#include "absl/status/status.h"
#include "executor/src/run/call.h"

namespace pipeloom::internal {

// Made before a forward, it tells afterwards which side inputs were written to.
class SideWatch {
 public:
  SideWatch(const Call& call, int microbatch);

  // An edit is lost on other ranks, and happens again in a recomputation or in
  // another microbatch that has the same tensor.
  absl::Status Check(bool may_edit_its_own) const;

 private:
  const Call& call_;
  const int microbatch_;
  c10::SmallVector<int64_t, 8> versions_;
};

// Whether an embedding's gradient depends on the other rows' words.
bool ScalesByFrequency(const Tensors& outputs);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_BATCH_GUARD_H_
