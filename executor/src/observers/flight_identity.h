// Who a rank is, as its flight record says it.

#ifndef PIPELOOM_EXECUTOR_SRC_OBSERVERS_FLIGHT_IDENTITY_H_
#define PIPELOOM_EXECUTOR_SRC_OBSERVERS_FLIGHT_IDENTITY_H_

#include "flight/flight_record.h"
#include "pipeloom/executor/options.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Where the transports do not know the job's ranks, pipelines are taken to be
// consecutive: first by replica, then by shard group.
FlightIdentity Identify(const ExecutorOptions& options, const Plan& plan);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_OBSERVERS_FLIGHT_IDENTITY_H_
