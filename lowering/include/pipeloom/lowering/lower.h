// From a Schedule to a checked Plan.

#ifndef PIPELOOM_LOWERING_LOWER_H_
#define PIPELOOM_LOWERING_LOWER_H_

#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/ir/costs.h"
#include "pipeloom/ir/plan.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// The collectives that a Plan holds besides its messages.
struct CollectiveOptions {
  // Average each stage's gradients over its replicas, from its REDUCE_GRAD on.
  // A stage that has no REDUCE_GRAD gets one.
  bool data_parallel = false;
  // For each tied weight, the stages that hold a copy.
  std::vector<std::vector<int>> tied_stages;
  // Sum the gradient norm over the pipeline, and over this many further groups.
  bool gradient_norm = false;
  int norm_groups = 0;
  // Hand the loss to every rank.
  bool share_loss = false;
};

struct LowerOptions {
  // Decide the order of messages.
  Costs costs;
  // Announce each message's shapes before its tensors.
  bool send_shapes = false;
  CollectiveOptions collectives;
};

// Verifies `schedule`, places its messages, assigns streams, events and slots,
// and checks the result with CheckPlan().
//
// A schedule that holds messages keeps their order, and is refused with
// InvalidArgument if that order is unsafe under Queues::kRank.
absl::StatusOr<Plan> Lower(const Schedule& schedule,
                           const LowerOptions& options = {});

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_LOWER_H_
