// Finds a weight that a model shares between two stages, and that nobody tied.

#ifndef PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORGOTTEN_TIES_H_
#define PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORGOTTEN_TIES_H_

#include "absl/status/status.h"
#include "executor/src/gradients/account.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// Every rank calls it after a weight's first backward, before it is updated,
// and gets the same FailedPrecondition. It waits for the device.
absl::Status CheckForgottenTies(const Account& account, Transport& pipeline,
                                Streams& streams);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_AGREEMENT_FORGOTTEN_TIES_H_
