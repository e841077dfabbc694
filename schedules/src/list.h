// What `list` tells its user.

#ifndef PIPELOOM_SCHEDULES_SRC_LIST_H_
#define PIPELOOM_SCHEDULES_SRC_LIST_H_

#include <string>

#include "pipeloom/schedules/registry.h"

namespace pipeloom {

// A line for each schedule, with its bubble and its memory.
std::string ListAsText(const Registry& registry);
// {"schedules": [{"name", "aliases", "summary", "bubble", "memory",
// "forward_only", "stages_per_rank": {"min", "max", "default"}}]}. A null "max"
// means no limit.
std::string ListAsJson(const Registry& registry);

}  // namespace pipeloom

#endif  // PIPELOOM_SCHEDULES_SRC_LIST_H_
