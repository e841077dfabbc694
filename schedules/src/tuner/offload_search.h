// The search with offloading. It tunes for several larger memories, has copies
// bring each result down to the real one, and takes the fastest that fits. So
// what is kept, offloaded or recomputed is chosen together.

#ifndef PIPELOOM_SCHEDULES_SRC_TUNER_OFFLOAD_SEARCH_H_
#define PIPELOOM_SCHEDULES_SRC_TUNER_OFFLOAD_SEARCH_H_

#include <functional>

#include "absl/status/statusor.h"
#include "pipeloom/schedules/tune.h"

namespace pipeloom::tuner {

using PlainSearch =
    std::function<absl::StatusOr<TuneResult>(const TuneOptions&)>;

// `search` never offloads. With a `start`, that competes in place of the named
// schedules.
absl::StatusOr<TuneResult> TuneOffloading(const TuneOptions& options,
                                          const PlainSearch& search,
                                          const Schedule* start = nullptr);

}  // namespace pipeloom::tuner

#endif  // PIPELOOM_SCHEDULES_SRC_TUNER_OFFLOAD_SEARCH_H_
