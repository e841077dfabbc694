// The c10d transport on the CPU, and what it does about Gloo's habits.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_HOST_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_HOST_H_

#include <memory>
#include <vector>

#include "executor/src/transports/c10d/c10d_base.h"

namespace pipeloom::internal {

// Gloo's writes to a closed connection raise SIGPIPE, which Python ignores but
// which would end a C++ program. Disarms it, unless the program has a handler.
void SurviveBrokenPipes();

// Closes every connection of a Gloo backend, whose own abort() does nothing.
void CloseGloo(c10d::Backend& backend);

// `notices` may be null.
std::shared_ptr<C10dTransport> MakeHostTransport(
    c10::intrusive_ptr<c10d::Backend> backend, std::vector<int> world_ranks,
    std::unique_ptr<AbortNotices> notices);

}  // namespace pipeloom::internal

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_C10D_C10D_HOST_H_
