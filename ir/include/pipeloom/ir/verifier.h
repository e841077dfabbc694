// Decides whether a schedule is complete, ordered and free of deadlock.
//
// Everything here takes any Schedule value at all, and time and memory that are
// linear in its size. validate.h adds files, budgets and reports.

#ifndef PIPELOOM_IR_VERIFIER_H_
#define PIPELOOM_IR_VERIFIER_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pipeloom/ir/action_index.h"
#include "pipeloom/ir/diagnostic.h"
#include "pipeloom/ir/queues.h"
#include "pipeloom/ir/schedule.h"

namespace pipeloom {

// Returns OK if `schedule` runs to its end on a transport of that model, and
// otherwise InvalidArgument, explaining the faults.
//
// A schedule without messages is valid when it is complete and its
// dependencies have no cycle; lowering then places its messages safely. One
// that holds any message must hold exactly one SEND, after the producer, and
// one RECV, before the consumer, for all that passes between two ranks, and
// none between stages of one rank.
//
// A stage with an UNSHARD or a RESHARD starts sharded, and may compute only
// while unsharded. Its one REDUCE_GRAD follows its last weight gradient.
absl::Status Verify(const Schedule& schedule, Queues queues = Queues::kRank);

struct VerifyOptions {
  Queues queues = Queues::kRank;
  int max_diagnostics = kDefaultMaxDiagnostics;
  // Search for moves that mend the faults, and give them as remedies.
  bool advise = true;
};

struct Faults {
  // The independent faults, all of them errors. Empty for a valid schedule.
  DiagnosticList errors;
  // If the only fault is the order of messages: the strictest model under
  // which that order is safe, if there is one.
  std::optional<Queues> safe_under;
};

// The same check as Verify(), with its findings as data.
Faults FindFaults(const Schedule& schedule, const VerifyOptions& options = {});

// Indexes even a faulty schedule, unless its sizes, placement or skips are at
// fault. The result points to `schedule`.
std::optional<ActionIndex> TryIndex(const Schedule& schedule);

struct OrderedCompute {
  ActionIndex index;
  // Every node, in an order in which the compute can run: each row's compute
  // keeps its order, and each producer comes before its consumers.
  std::vector<int> order;
};

// Checks only the compute, and returns it ready to be walked. The result
// points to `schedule`, whose messages and sharding actions may hold anything.
absl::StatusOr<OrderedCompute> OrderCompute(const Schedule& schedule);

}  // namespace pipeloom

#endif  // PIPELOOM_IR_VERIFIER_H_
