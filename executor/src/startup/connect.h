// Makes every connection that an executor's steps will use.

#ifndef PIPELOOM_EXECUTOR_SRC_STARTUP_CONNECT_H_
#define PIPELOOM_EXECUTOR_SRC_STARTUP_CONNECT_H_

#include "absl/status/status.h"
#include "executor/src/run/streams.h"
#include "executor/src/run/watchdog.h"
#include "executor/src/startup/handshake.h"
#include "pipeloom/executor/transport.h"
#include "pipeloom/ir/plan.h"

namespace pipeloom::internal {

// Connects `pipeline` over the links that the tied weights and queue 0 of
// `plan` use, and gives `streams` a transport for each other queue. `hosts` is
// null, `pipeline` itself or its host channel. Every rank calls it.
absl::Status ConnectLinks(const Plan& plan, const Agreement& agreement,
                          Transport& pipeline, Transport* hosts,
                          Streams& streams, Watchdog& watchdog);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_STARTUP_CONNECT_H_
