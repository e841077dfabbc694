// What a recomputation needs to repeat a forward, and to leave no trace.

#ifndef PIPELOOM_EXECUTOR_SRC_RUN_REPLAY_H_
#define PIPELOOM_EXECUTOR_SRC_RUN_REPLAY_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "pipeloom/executor/tensors.h"

namespace pipeloom::internal {

class Replay {
 public:
  // Around the first forward.
  void Before(const Tensors& buffers);
  void After(const Tensors& buffers, const Tensors& outputs);

  // While it lasts, the buffers are copies, as the first forward found them.
  class Scope {
   public:
    Scope(Replay& replay, const Tensors& buffers);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // Fails if a buffer too large to copy has changed.
    absl::Status Check() const;

   private:
    std::vector<std::pair<at::Tensor, at::Tensor>> swapped_;
    std::vector<std::pair<at::Tensor, int64_t>> watched_;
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
