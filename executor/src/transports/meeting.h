// How the members of a new group find each other in the job's store.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_MEETING_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_MEETING_H_

#include <chrono>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeloom/executor/transports/world.h"

namespace pipeloom::internal {

// Meets the other processes of `ranks`, which are distinct ranks of the world
// and include this one. Returns a part of the store that they share, and that
// no earlier meeting has used, even one before the job's restart.
//
// After `timeout` it returns DeadlineExceeded, naming who is missing.
absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Meet(
    const World& world, const std::vector<int>& ranks,
    std::chrono::milliseconds timeout);

// The trainer's own store, of which `store` may be a part that Meet() gave.
const void* OriginOf(const c10d::Store& store);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_MEETING_H_
