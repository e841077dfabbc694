#include "executor/src/observers/flight_identity.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "absl/strings/numbers.h"

namespace pipeloom::internal {

FlightIdentity Identify(const ExecutorOptions& options, const Plan& plan) {
  const Transport& transport = *options.transport;
  const int size = transport.size();
  std::vector<const Transport*> groups;
  if (options.data_parallel) groups.push_back(options.data_parallel.get());
  for (const ShardGroup& group : options.shard_groups) {
    groups.push_back(group.transport.get());
  }
  int pipeline = 0;
  int stride = 1;
  bool known = !transport.world_ranks().empty() || size == 1;
  for (const Transport* group : groups) {
    pipeline += stride * group->rank();
    stride *= group->size();
    known = known && !group->world_ranks().empty();
  }
  FlightIdentity identity = {.rank = transport.rank(),
                             .members = transport.world_ranks(),
                             .pid = getpid(),
                             .plan_name = plan.name,
                             .plan_digest = Digest(plan),
                             .transport = transport.name(),
                             .device = transport.device().str(),
                             .release = PIPELOOM_VERSION};
  if (known && identity.members.empty()) {
    known = !groups.empty();
    if (known) identity.members = {groups[0]->world_ranks()[groups[0]->rank()]};
  }
  if (known && groups.empty()) {
    // Pipelines are either runs of ranks or interleaved.
    const int first = std::ranges::min(identity.members);
    const bool is_run = std::ranges::max(identity.members) - first < size;
    pipeline = is_run ? first / size : first;
  }
  identity.pipeline = options.flight_recorder.pipeline.value_or(pipeline);
  const auto numbered = [](int first, int step, int count) {
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) ranks[i] = first + i * step;
    return ranks;
  };
  if (!known) identity.members = numbered(identity.pipeline * size, 1, size);
  identity.global_rank = identity.members.at(identity.rank);
  stride = size;
  for (const Transport* group : groups) {
    (group == options.data_parallel.get() ? identity.replicas
                                          : identity.shards.emplace_back()) =
        known ? group->world_ranks()
              : numbered(identity.global_rank - stride * group->rank(), stride,
                         group->size());
    stride *= group->size();
  }

  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  identity.host = host.data();
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  if (restarts == nullptr || !absl::SimpleAtoi(restarts, &identity.attempt)) {
    identity.attempt = 0;
  }
  return identity;
}

}  // namespace pipeloom::internal
