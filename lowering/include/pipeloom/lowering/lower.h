// From a Schedule to a checked Plan.

#ifndef PIPELOOM_LOWERING_LOWER_H_
#define PIPELOOM_LOWERING_LOWER_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// How a rank's messages are spread over queues. Either way its host issues them
// in the one order that all ranks share.
enum class StreamMode {
  // They run one at a time, on the pipeline's communicator.
  kOne,
  // Each directed link has a communicator and a stream, so a late message holds
  // up only those of its link.
  kLink,
};

// "one" or "link", and the reverse. The error lists the names.
std::string ToString(StreamMode streams);
absl::StatusOr<StreamMode> ParseStreamMode(std::string_view name);

// The actions that no message may overlap, because they call collectives on
// communicators that nothing else orders against the pipeline's.
enum class Fence {
  kNone,
  // REDUCE_GRAD, which then follows the rank's last message.
  kReductions,
  kAll,
};

// The collectives that a Plan holds besides its messages.
struct CollectiveOptions {
  // Average each stage's gradients over its replicas, after its REDUCE_GRAD. A
  // stage that has no REDUCE_GRAD gets one. So that no message waits for them,
  // the reductions follow the rank's last message, but for the first one under
  // StreamMode::kLink.
  bool data_parallel = false;
  // Start each at its REDUCE_GRAD, for a transport whose calls never queue.
  bool reduce_at_once = false;
  // For each tied weight, the stages that hold a copy.
  std::vector<std::vector<int>> tied_stages;
  // Sum the gradient norm over the pipeline, and over this many further groups.
  bool gradient_norm = false;
  int norm_groups = 0;
  // Hand the loss to every rank.
  bool share_loss = false;
};

struct LowerOptions {
  // Decide the order of messages. If they give a `boundary`, each rank keeps to
  // the BufferCaps() that the memory model charges it for.
  Costs costs;
  // Announce each message's shapes before its tensors.
  bool send_shapes = false;
  CollectiveOptions collectives;
  StreamMode streams = StreamMode::kOne;
  Fence fence = Fence::kNone;
  // The most messages that a rank may hold at once, sent or received. To keep
  // to it, buffers are allocated later and senders are held back. What the Plan
  // at the default costs holds is always enough.
  std::optional<int> max_buffers;
  // See PlanTerms.
  bool paired_groups = false;
  // In place of `costs`, these decide when offloaded memory is released and
  // taken again. Each rank's peak is then the one that Simulate() gives for
  // them.
  std::optional<Costs> copy_costs;
};

// Verifies `schedule`, places its messages, assigns streams, events and slots,
// and checks the result with CheckPlan().
//
// A schedule that holds messages keeps their order, and is refused with
// InvalidArgument if that order is unsafe under Queues::kRank. Returns
// ResourceExhausted if it finds no order within `max_buffers`.
absl::StatusOr<Plan> Lower(const Schedule& schedule,
                           const LowerOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_LOWER_H_
