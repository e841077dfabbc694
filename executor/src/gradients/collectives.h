// Runs the all-reduces of a Plan: replicas, tied weights, the norm and the
// loss.

#ifndef PIPELOOM_EXECUTOR_SRC_GRADIENTS_COLLECTIVES_H_
#define PIPELOOM_EXECUTOR_SRC_GRADIENTS_COLLECTIVES_H_

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "executor/src/agreement/audit.h"
#include "executor/src/gradients/account.h"
#include "executor/src/gradients/gradient_bucket.h"
#include "executor/src/observers/reporter.h"
#include "executor/src/run/call.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Methods may throw what libtorch throws.
class Collectives {
 public:
  Collectives(const ExecutorOptions& options, const Account& account,
              Audit& audit, Streams& streams, Reporter& reporter);

  // Gives replicas their rank 0's weights and `buffers`, and the copies of a
  // tied weight their earliest stage's.
  absl::Status AlignWeights(const Tensors& buffers);
  // For a call that sums no gradients, and so would not see those copies drift.
  // It waits for the device.
  absl::Status CompareTies();

  // With `weights_changed`, the next reduction compares all weights with the
  // replicas'. Otherwise each stage compares one, in turn.
  void BeginStep(bool weights_changed);
  // A collective that this call has no use for is skipped, by all its ranks.
  // Those of the loss sum `loss` in place.
  absl::Status Prepare(const Collective& collective, const Call& call,
                       const at::Tensor& loss);
  absl::Status Start(const Collective& collective);
  absl::Status Finish(const Collective& collective);
  // Clips the gradients, spreads an overflow, and fills in the norm.
  void EndStep(Call& call);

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
  absl::Status Fold(const TiedWeight& tied);
  void Unfold(const TiedWeight& tied) const;
  at::Tensor SquaredNorm() const;

  const ExecutorOptions& options_;
  const Account& account_;
  Audit& audit_;
  Streams& streams_;
  Reporter& reporter_;
  std::map<const Collective*, InFlight> in_flight_;
  // The steps that have reduced, since the weights last changed.
  size_t reductions_ = 0;
  // Summed in place by one collective after another.
  at::Tensor squared_norm_;
};

// Whether the call takes the gradients' norm.
bool TakesNorm(const Call& call);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_GRADIENTS_COLLECTIVES_H_
