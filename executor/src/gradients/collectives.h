// Runs the all-reduces of a Plan: replicas, tied weights, the norm and the
// loss.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_COLLECTIVES_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_COLLECTIVES_H_

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/gradients/gradient_bucket.h"
#include "executor/src/gradients/weights.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/run/call.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class Collectives {
 public:
  Collectives(const ExecutorOptions& options, Weights weights, Streams& streams,
              Reporter& reporter);

  // At start-up: gives replicas their rank 0's weights, and the copies of a
  // tied weight their earliest stage's.
  absl::Status AlignWeights();

  void BeginCall(const Call& call);
  // A collective that this call has no use for is skipped, by all its ranks.
  void Prepare(const Collective& collective, Call& call);
  absl::Status Start(const Collective& collective);
  absl::Status Finish(const Collective& collective);
  // Clips the gradients, and fills in the norm and the shared loss.
  void EndCall(Call& call);

  // Drops all that a failed step left. The transports must have been aborted.
  void Clear();

 private:
  struct InFlight {
    std::optional<GradientBucket> bucket;
    Tensors buffers;
    std::vector<std::unique_ptr<Pending>> pending;
  };

  Transport& TransportOf(const Collective& collective) const;
  absl::Status Broadcast(Transport& transport, const at::Tensor& weight,
                         bool is_source, const std::vector<int>& ranks);
  at::Tensor SquaredNorm() const;
  at::Tensor LossToShare(Call& call) const;

  const ExecutorOptions& options_;
  const Weights weights_;
  Streams& streams_;
  Reporter& reporter_;
  std::map<const Collective*, InFlight> in_flight_;
  // Each is summed in place by one collective after another.
  at::Tensor squared_norm_;
  at::Tensor loss_;
};

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_COLLECTIVES_H_
