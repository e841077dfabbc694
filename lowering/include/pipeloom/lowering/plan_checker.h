// Judges a Plan on its own. It shares no logic with the passes that make one.

#ifndef PIPELOOM_LOWERING_PLAN_CHECKER_H_
#define PIPELOOM_LOWERING_PLAN_CHECKER_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

// What a caller may ask of a Plan beyond its safety.
struct PlanTerms {
  // The most messages that a rank may hold at once.
  std::optional<int> max_buffers;
  // Each group of transfers meets just one group, of the same messages. Its two
  // hosts can then wait for each other there, as to exchange shapes.
  bool paired_groups = false;
  // As `max_buffers`, for as many ranks as it has entries.
  std::vector<int> buffers_by_rank;
};

// Takes any value at all, and returns OK only if:
//  - every stage computes every microbatch once, after its inputs;
//  - every read of a slot follows its write, across streams too;
//  - no slot is released or reused while in flight, and none is left in use;
//  - saved activations are copied after their forward, evicted after that copy,
//    and back before their backward;
//  - each send meets its own receive, on a transport without tags;
//  - no rank waits for ever, even if every step blocks its rank until done;
//  - it meets `terms`.
//
// Otherwise returns InvalidArgument, naming the rank and step of one fault.
// Collectives that a stage calls by itself are outside this proof.
absl::Status CheckPlan(const Plan& plan, const PlanTerms& terms = {});

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_PLAN_CHECKER_H_
