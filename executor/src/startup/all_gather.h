// An all-gather made of sums, since those are all that a transport offers.

#ifndef PIPELOOM_EXECUTOR_SRC_STARTUP_ALL_GATHER_H_
#define PIPELOOM_EXECUTOR_SRC_STARTUP_ALL_GATHER_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "executor/src/run/streams.h"
#include "pipeloom/executor/transport.h"

namespace pipeloom::internal {

// Returns every rank's `bytes`, in rank order. Refuses more than 128 MiB from
// one rank.
absl::StatusOr<std::vector<std::string>> AllGather(const std::string& bytes,
                                                   Transport& transport,
                                                   Streams& streams);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_STARTUP_ALL_GATHER_H_
