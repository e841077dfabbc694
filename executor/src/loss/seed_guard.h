// Refuses a stage that starts a gradient by itself, and does not know by how
// much the step weighs its microbatch.

#ifndef PIPELOOM_EXECUTOR_SRC_LOSS_SEED_GUARD_H_
#define PIPELOOM_EXECUTOR_SRC_LOSS_SEED_GUARD_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "executor/src/loss/weigher.h"
#include "executor/src/rows/row_guard.h"

namespace pipeloom::internal {

// It serves one stage's training. A stage is taken to go by the loss_weight
// that it last read, or else by 1. What other stages read does not count.
class SeedGuard {
 public:
  SeedGuard(const Weigher& weigher, int num_microbatches)
      : weigher_(weigher), passes_(num_microbatches) {}

  void BeginAction() { reads_ = weigher_.reads(); }
  // The graph is searched once for each footprint. Returns whether it is new.
  bool EndForward(int microbatch, Footprint footprint, const Tensors& outputs);
  // After that, if the forward has run a backward into weights or inputs.
  absl::Status CheckOwnBackward(int microbatch, bool is_recomputed) const;
  void EndLoss(int microbatch, const Tensors& outputs);
  // After B, I or W. A function may ask for its weight in any of them.
  absl::Status EndBackward(int microbatch, bool is_over);

 private:
  // A custom function that takes a reduced loss beside a tensor. It is there to
  // make up a gradient for one of them.
  struct Injector {
    // Empty if there is none.
    std::string name;
    bool is_in_loss = false;
  };
  struct Pass {
    Injector* injector = nullptr;
    bool is_novel = false;
    bool has_asked = false;
  };

  void NoteReads(int microbatch);
  bool KnowsWeight(int microbatch) const;

  const Weigher& weigher_;
  absl::node_hash_map<Footprint, Injector> injectors_;
  std::vector<Pass> passes_;
  int64_t reads_ = 0;
  std::optional<double> last_read_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_LOSS_SEED_GUARD_H_
