// What a recomputation needs to repeat a forward, and to leave no trace.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_REPLAY_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_REPLAY_H_

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

// Larger buffers are tables or frozen weights, and are only watched.
inline constexpr int64_t kMostCopied = 1 << 20;

class Replay {
 public:
  // A write through `data` leaves no trace but the values. Comparing those
  // waits for the device, so a stage does it for its first microbatch alone.
  struct Memory {
    bool has_compared = false;
    bool has_watched = false;
    // The positions of the buffers that its forward changed.
    std::set<size_t> changing;
  };

  // Around the forward that will be repeated.
  void Before(const Tensors& buffers);
  void After(const Tensors& buffers, const Tensors& outputs, Memory& memory);

  // While it lasts, the buffers are copies, as the first forward found them.
  class Scope {
   public:
    Scope(Replay& replay, const Tensors& buffers, Memory& memory);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // Fails if a buffer too large to copy has changed. Those that no forward
    // changes are the real ones again, since the backward may write to them.
    absl::Status EndForward();
    // Fails if it has written to a copy.
    absl::Status EndBackward() const;

   private:
    struct Watched {
      at::Tensor buffer;
      int64_t version;
      at::Tensor sample;
    };

    struct Swapped {
      at::Tensor buffer;
      at::Tensor own;
      int64_t version;
      bool changes;
    };

    std::vector<Swapped> swapped_;
    std::vector<Watched> watched_;
  };

  // Has `audit` fail if the repeat has given other outputs.
  absl::Status Compare(const Tensors& outputs, const std::string& place,
                       Audit& audit);

 private:
  // For each buffer that the forward changed, its value before.
  Tensors earlier_;
  std::vector<int64_t> versions_;
  Tensors samples_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_RUN_REPLAY_H_
