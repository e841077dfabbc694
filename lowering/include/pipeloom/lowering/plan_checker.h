// Judges a Plan on its own. It shares no logic with the passes that make one.

#ifndef PIPELOOM_LOWERING_PLAN_CHECKER_H_
#define PIPELOOM_LOWERING_PLAN_CHECKER_H_

#include "absl/status/status.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom {

// Takes any value at all, and returns OK only if:
//  - every stage computes every microbatch once, after its inputs;
//  - every read of a slot follows its write, across streams too;
//  - no slot is released or reused while in flight, and none is left in use;
//  - each send meets its own receive, on a transport without tags;
//  - no rank waits for ever, even if every step blocks its rank until done.
//
// Otherwise returns InvalidArgument, naming the rank and step of one fault.
// Collectives that a stage calls by itself are outside this proof.
absl::Status CheckPlan(const Plan& plan);

}  // namespace pipeloom

#endif  // PIPELOOM_LOWERING_PLAN_CHECKER_H_
